"""`verify`: comparing a program with its model at the sizes most likely to differ."""
