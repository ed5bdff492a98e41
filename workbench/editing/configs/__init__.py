"""Keeps other libraries' configs true, so that `save_pretrained` writes the edited model.

No table says which config key makes which layer. After an edit, `outline.py` compares the model
with one that is constructed from the config, `guesses.py` proposes changes to the config, and
`search.py` keeps those that bring the two closer. `update.py` stores the result, or blocks saving
if a difference remains. To support another library, add a `Config` to `libraries.py`.
"""
