"""An invented shop: its items, and what its customers bought, in order."""

import numpy as np

ITEMS = 100_000
CODES = 64  # An item's id is three codes: its department, its shelf, and its place there.
LEVELS = 3
TOKEN_NAMES = [f"<{level}_{code}>" for level in "abc" for code in range(CODES)]
COLOURS = ["Red", "Blue", "Green", "Black", "White", "Grey", "Yellow"]
PRODUCTS = [
    *("kitchen kettle", "kitchen teapot", "garden spade", "garden bench", "office lamp"),
    *("office chair", "sports racket", "sports helmet", "clothes scarf", "clothes jacket"),
    *("music guitar", "music drum", "toys kite", "toys puzzle"),
]


class Shop:
    """A customer tends to stay in a department or move to a related one, and likes bestsellers."""

    def __init__(self, seed: int = 0) -> None:
        self._random = random = np.random.default_rng(seed)
        # Most combinations of codes are no item, which is why the search needs a catalog.
        stocked = np.sort(random.choice(CODES**LEVELS, ITEMS, replace=False))
        codes = np.stack(np.unravel_index(stocked, (CODES,) * LEVELS), axis=1)  # [items, levels]
        self.tokens = codes + CODES * np.arange(LEVELS)  # Each level has tokens of its own.

        department, shelf, place = codes.T
        self._related = random.integers(CODES, size=(CODES, 3))
        appeal = random.lognormal(sigma=1.5, size=(2, CODES, CODES))
        sales = appeal[0, department, shelf] * appeal[1, shelf, place]
        # Items are sorted by department, so this rises by exactly 1 across each department.
        self._cumulative = np.cumsum(sales / np.bincount(department, sales)[department])

    def describe(self, item: int) -> tuple[str, str]:
        """An item's title and category. Like the model, they go by its codes."""
        first, second, _ = self.tokens[item]
        category, product = PRODUCTS[first % len(PRODUCTS)].split()
        return f"{COLOURS[second % len(COLOURS)]} {product} no. {item}", category

    def stock(self) -> list[tuple[int, float, bool]]:
        """Each item's number, its price, and whether it is in stock."""
        prices, is_there = self._random.lognormal(3, 1, ITEMS), self._random.random(ITEMS) < 0.8
        return list(zip(range(ITEMS), prices.round(2).tolist(), is_there.tolist(), strict=True))

    def histories(self, customers: int, length: int) -> np.ndarray:
        """[customers, length] item numbers. Nobody buys an item twice."""
        random = self._random
        bought = np.full((customers, length), -1)
        department = random.integers(CODES, size=customers)
        for step in range(length):
            choosing = np.arange(customers)
            while len(choosing):
                draws = department[choosing] + random.random(len(choosing))
                items = bought[choosing, step] = self._cumulative.searchsorted(draws)
                choosing = choosing[(bought[choosing, :step] == items[:, None]).any(axis=1)]
            elsewhere = self._related[department, random.integers(3, size=customers)]
            department = np.where(random.random(customers) < 0.4, department, elsewhere)
        return bought
