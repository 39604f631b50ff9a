"""How much memory a run needs, how much there is, and the choices that follow."""
