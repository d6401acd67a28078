"""Message formats: bytes to records, and back."""
