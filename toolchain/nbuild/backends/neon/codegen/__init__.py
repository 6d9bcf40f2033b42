"""Makes the parameter objects of templates/neon, and the stages that use them.

Templates own signatures, loops and the unrolled multiply-accumulates. Their parameters are frozen
dataclasses of numbers, names and finished text. `vector_builder` spells all vector code that Python
produces, and `addressing` the index arithmetic.
"""
