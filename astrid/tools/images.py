"""Pictures made fit for every provider on their way in, so that none can spoil later requests."""

import base64
import io

from astrid.core.errors import ToolError
from astrid.core.messages import Image

SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")
MAX_FILE_BYTES = 64 * 1024 * 1024
MAX_PIXELS = 80_000_000
SIDE = 2000  # the most that Anthropic takes in a request with many images
SENT_BYTES = 1_000_000  # well under the 5 MB for one, as every later request carries it too
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")


def fit_image(data: bytes) -> Image:
    """Upright, shrunk and stripped of metadata. Blocks."""
    from PIL import Image as Pillow
    from PIL import ImageOps

    if len(data) > MAX_FILE_BYTES:
        raise ToolError(f"The image is over {MAX_FILE_BYTES:,} bytes. Make a smaller copy.")
    try:
        opened = Pillow.open(io.BytesIO(data), formats=_FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise Pillow.DecompressionBombError
        picture = ImageOps.exif_transpose(opened).convert("RGBA")
    except Pillow.DecompressionBombError as error:
        raise ToolError(f"The image has over {MAX_PIXELS:,} pixels. Make a smaller copy.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise ToolError(f"That is not a whole image in one of these formats: {', '.join(_FORMATS)}.") from error
    picture.thumbnail((SIDE, SIDE))
    flat = Pillow.new("RGB", picture.size, "white")
    flat.paste(picture, mask=picture)
    kind = "jpeg" if opened.format == "JPEG" else "png"
    while True:
        flat.save(saved := io.BytesIO(), kind, quality=85)
        if saved.tell() <= SENT_BYTES:
            return Image(f"image/{kind}", base64.b64encode(saved.getvalue()).decode())
        if kind == "jpeg":
            flat.thumbnail((max(flat.size) * 3 // 4,) * 2)
        kind = "jpeg"
