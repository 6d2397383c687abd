"""Pictures of an episode: a contact sheet, a clip, and the parts they share with the terminal."""
