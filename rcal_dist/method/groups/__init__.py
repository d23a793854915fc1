"""Which images are shots of one thing: copies, crops, bursts and video frames.

`graph` finds each row's nearest neighbors, with FAISS. `links` decides which of them are nearer than chance
would put them, and `sequences` adds the rows that follow each other in the source.
`grouping` joins the links.
"""
