"""Finding out what is wrong with a program: verify, minify, draft."""
