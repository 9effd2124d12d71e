"""`verify`: comparing a program with its model at the sizes most likely to differ.

`explore` chooses the sizes, within the memory that `footprint` estimates. At each, `checks` decides
whether the two agree. It has `runs` call them, on inputs from `calls` and with the random numbers
that `draws` steers. At the end, `narrow` turns the sizes that failed into conditions.
"""
