"""`rcal review`: a local page on which a person settles the suspects. It starts without torch."""
