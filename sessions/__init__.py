"""The nox sessions that install something more. noxfile.py imports every module here."""
