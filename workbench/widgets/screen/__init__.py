"""The screen of one session. `screen.py` joins the other files, each of which has one job."""
