"""What both devices share. It knows no CuPy and makes no choices."""
