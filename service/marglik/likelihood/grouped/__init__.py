"""The likelihood of independent subjects: one low-dimensional integral for each, evaluated in blocks of subjects."""
