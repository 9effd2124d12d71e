"""`observe`: recording real calls, inferring their shapes, and exporting one program for all."""
