"""The recorder's process: one thread that answers astrid's requests and the agent's paused system calls.

It is a process of its own so that programs never wait for astrid's screen, go on while astrid is suspended, and have
their changes recorded in full when astrid is killed. It ends with astrid, or with the last daemon that it started.
"""

import contextlib
import errno
import os
import pickle
import select
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from astrid.guard.sandbox import seccomp
from astrid.guard.sandbox.monitor import Monitor, WriteCall, decode, plain_creation, read_open
from astrid.guard.sandbox.paths import within
from astrid.guard.sandbox.seccomp import Syscall
from astrid.plugins.checkpoints.open_files import OpenFiles
from astrid.plugins.checkpoints.program import IGNORED_SIGNALS, ObservedProgram, start_program
from astrid.plugins.checkpoints.tracker import AbandonedError, SessionTracker, TrackerSupervisor
from astrid.plugins.checkpoints.types import OpenStep, RecorderSetup, StepOutcome
from astrid.protocol.errors import AstridError

_MAX_DESCRIPTORS = 16
_LAST_WRITES_SECONDS = 0.5  # for programs to die after astrid has
_THREADS_REMEMBERED = 4096


class RecorderService:
    def __init__(self, control: socket.socket) -> None:
        self._control: socket.socket | None = control
        self._supervisor = TrackerSupervisor(self._while_waiting, self._during_long_save)
        self._steps = self._supervisor.steps
        self._programs: dict[int, ObservedProgram] = {}  # by the listener's descriptor
        self._questions: dict[int, ObservedProgram] = {}  # by the descriptor on which astrid answers
        self._unreaped: dict[int, tuple[ObservedProgram, int]] = {}  # by pid, with the pipe for its exit status
        self._deferred: list[tuple[ObservedProgram, Syscall]] | None = None  # calls received during other work, or None
        self._deadline: float | None = None
        self._caller_is_waiting: Callable[[], bool] = lambda: True
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._poll.register(self._signals, select.POLLIN)

    def run(self) -> None:
        while self._control or self._programs:
            due = self._supervisor.current.recorder.next_due() if self._supervisor.current else None
            for descriptor, events in self._wait(due or self._deadline):
                self._handle(descriptor, events)
                if self._deferred is not None:  # what else was ready may have been received meanwhile
                    break
            while self._deferred:
                self._before_write(*self._deferred.pop(0))
            self._deferred = None
            if due and due <= time.monotonic():
                self._supervisor.try_or_warn(lambda tracker: tracker.recorder.check_due(), commit=False)
            if self._deadline and self._deadline <= time.monotonic():
                self._finish()
        self._finish()

    def _wait(self, wake: float | None) -> list[tuple[int, int]]:
        """A busy program's changes are committed in batches, but never left uncommitted during a pause."""
        if self._deferred:
            return []
        if self._supervisor.current and self._supervisor.current.store.in_transaction:
            if ready := self._poll.poll(1):
                return ready
            self._supervisor.try_or_warn(lambda _: None)
        return self._poll.poll(None if wake is None else max(0.0, wake - time.monotonic()) * 1000)

    def _handle(self, descriptor: int, events: int) -> None:
        if program := self._programs.get(descriptor):
            if not events & select.POLLIN:
                self._program_ended(program)
            elif (call := program.listener.receive()) and not self._answer_read(program, call):
                self._before_write(program, call)
        elif program := self._questions.get(descriptor):
            self._receive_answer(program)
        elif descriptor == self._signals:
            os.read(descriptor, 4096)
            self._reap()
        elif self._control and descriptor == self._control.fileno():
            self._request(self._control)

    def _answer_read(self, program: ObservedProgram, call: Syscall) -> bool:
        """Whether it only opens a file to read. That is the commonest call, and it never needs the store."""
        if not read_open(call):
            return False
        if last := program.last_calls.get(call.thread):
            last.finished = True
        if not program.monitors or program.passes_monitors(call, None, 0, True):
            program.listener.answer(call)
        return True

    def _before_write(self, program: ObservedProgram, call: Syscall) -> None:
        listener = program.listener
        if last := program.last_calls.get(call.thread):
            last.finished = True
        elif len(program.last_calls) > _THREADS_REMEMBERED:
            program.last_calls.clear()
        program.last_calls[call.thread] = call
        if seccomp.NAMES[call.number] == "ftruncate":
            listener.answer(call, 0 if self._may_empty(program, call) else errno.EACCES)
            return
        if not (program.steps and (step := self._steps.get(program.steps[-1]))):
            self._continue_call(program, call, None, 0)
            return
        try:
            tracker = self._supervisor.current
            if tracker and (plain := plain_creation(call)) and tracker.recorder.try_fast_path(step, call, *plain):
                listener.answer(call)
                return
            write = decode(call)
        except PermissionError:  # a folder that it may not enter, or a program that hides its memory, as ssh-agent does
            write = None
            if not os.access(f"/proc/{call.thread}/root", os.F_OK) and listener.is_waiting(call):
                name, reason = f"some changes of `{step.label}`", "it ran a program that cannot be observed"
                self._supervisor.try_or_warn(lambda tracker: tracker.log.note_unrecorded(name, reason))
        except OSError:  # the call is going to fail in the same way
            write = None
        self._continue_call(program, call, write, 0)

    def _may_empty(self, program: ObservedProgram, call: Syscall) -> bool:
        """The file was checked and recorded when it was opened, but nothing then showed that it would be emptied."""
        if not (program.steps and (step := self._steps.get(program.steps[-1]))):
            return True
        try:
            write = WriteCall("modify", os.readlink(call.descriptor_path()))
        except OSError:  # the call is going to fail, or the program cannot be observed
            return True
        verdicts: list[bool] = []
        self._supervisor.try_or_warn(lambda it: verdicts.append(it.guard.allows(step, write, call)), commit=False)
        return any(verdicts)  # there is none if the store failed, and then the write must not happen

    def _continue_call(self, program: ObservedProgram, call: Syscall, write: WriteCall | None, monitor: int) -> None:
        """Check the call with the monitors from that index on, record its write, and let it continue."""
        listener = program.listener
        is_read = write is None and read_open(call) is not None
        if not program.passes_monitors(call, write, monitor, is_read):
            return
        if is_read or not (program.steps and (step := self._steps.get(program.steps[-1]))):
            listener.answer(call)
            return

        error = 0

        def record(tracker: SessionTracker) -> None:
            nonlocal error
            tracker.recorder.close_finished()
            if write:
                tracker.observer.before(step, write, call)
                error = 0 if tracker.guard.allows(step, write, call) else errno.EACCES

        self._caller_is_waiting = lambda: listener.is_waiting(call)
        # If the old content cannot be saved, the write must not happen.
        is_recorded = self._supervisor.try_or_warn(record, commit=False)
        listener.answer(call, error if is_recorded else errno.EIO)
        self._caller_is_waiting = lambda: True

    def _receive_answer(self, program: ObservedProgram) -> None:
        assert program.questions
        try:
            message = program.questions.recv(4096)
        except ConnectionError:
            message = b""
        if not message:
            self._close_questions(program)
            return
        call_id, error = pickle.loads(message)
        call, write, next_monitor, _ = program.asking.pop(call_id)
        program.monitors[next_monitor - 1].answered(call, error)
        if error:
            program.listener.answer(call, error)
        else:
            self._continue_call(program, call, write, next_monitor)

    def _close_questions(self, program: ObservedProgram) -> None:
        if questions := program.questions:
            self._poll.unregister(questions)
            del self._questions[questions.fileno()]
            questions.close()
        program.questions = None
        while program.asking:
            call, write, next_monitor, required = program.asking.popitem()[1]
            if required:
                program.listener.answer(call, errno.EIO)
            else:
                self._continue_call(program, call, write, next_monitor)

    def _request(self, control: socket.socket) -> None:
        """Each request is one byte with descriptors: a socket for the reply, a file with the request, and any more."""
        try:
            byte, descriptors, _, _ = socket.recv_fds(control, 1, _MAX_DESCRIPTORS)
        except ConnectionError:
            byte, descriptors = b"", []
        if not byte:
            self._astrid_ended(control)
            return
        with contextlib.ExitStack() as files:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            for descriptor in descriptors[1:]:
                files.callback(os.close, descriptor)
            reply = files.enter_context(socket.socket(fileno=descriptors[0]))
            name, arguments, is_awaited = pickle.loads(os.pread(descriptors[1], os.fstat(descriptors[1]).st_size, 0))
            self._caller_is_waiting = lambda: not (is_awaited and _is_closed(reply))
            try:
                outcome: tuple[object, Exception | None] = self._dispatch(name, arguments, descriptors[2:]), None
            except AbandonedError:
                return
            except (AstridError, OSError) as error:
                outcome = None, error
            except Exception as error:  # every running command depends on this process
                outcome = None, AstridError(f"The checkpoint recorder could not {name}: {error}.")
            finally:
                self._caller_is_waiting = lambda: True
            if not is_awaited:
                self._supervisor.warnings += [str(outcome[1])] if outcome[1] else []
                return
            with contextlib.suppress(OSError):
                reply.sendall(pickle.dumps((*outcome, self._supervisor.warnings)))
                self._supervisor.warnings.clear()

    def _dispatch(self, name: str, arguments: tuple[Any, ...], descriptors: list[int]) -> object:
        if name in ("spawn", "claim"):
            return getattr(self, name)(descriptors, *arguments)
        if name in ("configure", "begin_turn", "end", "finish"):
            return getattr(self, name)(*arguments)
        return self._supervisor.use_for_request(lambda tracker: getattr(tracker, name)(*arguments))

    def configure(self, setup: RecorderSetup, turn: int, observe: bool) -> None:
        self._supervisor.setup, self._supervisor.turn = setup, turn
        if observe:
            seccomp.adopt_orphans()
            self._supervisor.open_files = OpenFiles()

    def begin_turn(self, turn: int, prompt_hooks: str) -> None:
        self._supervisor.turn = turn
        if self._supervisor.current:
            self._supervisor.use(lambda tracker: tracker.begin_turn(turn, prompt_hooks))

    def spawn(
        self,
        descriptors: list[int],
        argv: Sequence[str],
        cwd: str,
        environment: Mapping[str, str],
        numbers: list[int],
        syscalls: frozenset[str],
    ) -> int:
        """The first descriptor is a pipe that gets the exit status. The program gets the others under `numbers`."""
        program = start_program(argv, cwd, environment, dict(zip(numbers, descriptors[1:], strict=True)), syscalls)
        self._unreaped[program.pid] = program, os.dup(descriptors[0])
        self._programs[program.listener.descriptor] = program
        self._poll.register(program.listener.descriptor, select.POLLIN)
        return program.pid

    def claim(self, descriptors: list[int], key: int, step: OpenStep, pid: int, monitors: Sequence[Monitor]) -> None:
        """From now on, what this program writes belongs to this step. Any monitors ask on the one descriptor."""
        if key not in self._steps:
            self._dispatch("begin", (key, step), [])
        for program in self._programs.values():
            if program.pid == pid:
                program.steps.append(key)
                if monitors:
                    program.monitors, program.questions = monitors, socket.socket(fileno=os.dup(descriptors[0]))
                    self._questions[program.questions.fileno()] = program
                    self._poll.register(program.questions, select.POLLIN)

    def end(self, key: int, outcome: StepOutcome) -> None:
        """A step stays open while a program that it started lives."""
        if not (step := self._steps.get(key)):
            return
        step.ended = True
        for program in self._programs.values():
            program.steps[1:] = [other for other in program.steps[1:] if other != key]
        if not any(key in program.steps for program in self._programs.values()):
            self._close_step(key, outcome)

    def finish(self) -> bool:
        """Close the store. Says whether this process is about to end."""
        for descriptor, events in self._poll.poll(0):
            if descriptor in self._programs and not events & select.POLLIN:
                self._program_ended(self._programs[descriptor])
        self._finish()
        return not self._programs

    def _program_ended(self, program: ObservedProgram) -> None:
        self._close_questions(program)
        self._poll.unregister(program.listener.descriptor)
        del self._programs[program.listener.descriptor]
        os.close(program.listener.descriptor)
        if program.steps and (step := self._steps.get(program.steps[0])) and step.ended:
            self._close_step(program.steps[0], "done")

    def _close_step(self, key: int, outcome: StepOutcome) -> None:
        self._supervisor.try_or_warn(lambda tracker: tracker.close_step(key, outcome))
        self._steps.pop(key, None)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._unreaped:
                    program, pipe = self._unreaped.pop(ended[0])
                    program.listener.end_thread()
                    with contextlib.suppress(OSError):
                        os.write(pipe, b"%d" % os.waitstatus_to_exitcode(ended[1]))
                    os.close(pipe)

    def _astrid_ended(self, control: socket.socket) -> None:
        self._poll.unregister(control)
        control.close()
        self._control, self._deadline = None, time.monotonic() + _LAST_WRITES_SECONDS
        for pid in self._unreaped:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)

    def _finish(self) -> None:
        """Close all steps. The calls of surviving daemons still pass, unrecorded, as they fail without a listener."""
        self._deadline, self._caller_is_waiting = None, lambda: True
        for key in list(self._steps):
            self._close_step(key, "killed")
        self._supervisor.close()

    def _while_waiting(self) -> None:
        """The writer that has the store may be an astrid that one of our programs started, and be waiting for us."""
        self._receive_waiting()
        time.sleep(0.0005)

    def _receive_waiting(self) -> None:
        """Defer the calls that need the store. Until a call is received, a signal can make it fail with EINTR."""
        self._deferred = self._deferred or []
        listeners = select.poll()
        for descriptor in self._programs:
            listeners.register(descriptor, select.POLLIN)
        waiting = [self._programs[descriptor] for descriptor, events in listeners.poll(0) if events & select.POLLIN]
        for program in waiting:
            if (call := program.listener.receive()) and not self._answer_read(program, call):
                with contextlib.suppress(OSError):
                    if (write := decode(call)) and self._needs_no_store(write.path):
                        if program.passes_monitors(call, write, 0, False):
                            program.listener.answer(call)
                        continue
                self._deferred.append((program, call))

    def _needs_no_store(self, path: str) -> bool:
        """Writes to /dev and astrid's home are not recorded, except to a worktree inside that home."""
        setup = self._supervisor.setup
        worktrees = (str(root) for root in setup.roots if root.is_relative_to(setup.home))
        return path.startswith((f"{setup.home}/", "/dev/")) and not within(path, worktrees)

    def _during_long_save(self) -> None:
        self._receive_waiting()
        if not self._caller_is_waiting():
            raise AbandonedError


def _is_closed(reply: socket.socket) -> bool:
    poll = select.poll()
    poll.register(reply, select.POLLIN)
    return bool(poll.poll(0))


def main() -> None:
    """Its standard input is the socket that requests come in on."""
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    RecorderService(socket.socket(fileno=0)).run()
    os._exit(0)  # all is saved, and astrid is waiting
