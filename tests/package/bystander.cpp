// Nothing: only its compile command matters.
