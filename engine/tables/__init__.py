"""Tables of any format as Arrow columns, with one meaning for ids, numbers, times and gaps.

Catalogs, batches and cases all read them here. Nothing here knows of models or requests.
"""
