"""The drawing code behind `replaytool show`, which displays one episode of a store.

`content` chooses the images and curves to show. `sheet` draws them as one picture, `clip` as a
video, and `terminal` as text. `files` saves a picture or a video.
"""
