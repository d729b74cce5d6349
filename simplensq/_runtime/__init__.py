"""What the library needs from Python and from the program around it. None of it is about NSQ."""
