"""`hornbeam pack`: a checkpoint and its ids, as any code base saves them, to a recommender folder.
All that Hornbeam knows of other code bases is here.
"""
