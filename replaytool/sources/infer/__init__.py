"""Inferring a recipe for users' own files, which follow no library's convention.

Planning a conversion goes through these modules:

1. `bundles` groups the files that belong together, and `detect` decides which of them hold
   episodes, as opposed to weights, logs or settings.
2. `sampling` reads the start of a few of them. `choices` makes a `Hypothesis` about each slot of
   the recipe as it does so, and `resolve` turns the hypotheses into one recipe for all the files
   that have the same arrays.
3. `reader` then reads every file with that recipe. A file whose data contradicts it is an error.

The guesses are functions that change nothing, in `groups`, `names`, `tuples`, `time_axis`,
`padding`, `boundaries`, `autoreset` and `alignment`. Most of them rest on `measures`. `review`
warns of what a file seems to lack, and `preview` describes a file for `replaytool inspect`.
"""
