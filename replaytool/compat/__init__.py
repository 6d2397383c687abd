"""Drop-ins and recorders for other libraries."""
