"""A prepared request on its way through workers, and its reply on the way back."""
