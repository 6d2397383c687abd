"""What formats share: containers, encodings, and cutting rows into episodes."""
