"""Recipes, which state how named arrays become episodes, and the code that applies them.

Nothing in this package guesses. A recipe comes from the user, from a library's format in
`sources.formats`, or from `sources.infer`. docs/recipes.md describes recipes for users.

`schema` defines a recipe. `apply` runs the stages that follow one, and its docstring lists them.
`split` is the last stage, which formats that need no other stage also call by themselves.
"""
