"""Which config serves a call, and its compiled kernel. No torch here."""
