"""One turn: the step loop and the tool batch."""
