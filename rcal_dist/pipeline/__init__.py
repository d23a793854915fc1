"""Run the stages in order: skip what is done, resume what is not, and redo what a change has outdated."""
