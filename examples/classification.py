"""Sorts headlines into labels that the model was never trained on, each with a probability."""

from hornbeam.engine import Engine, RankParams

# The words that count for each label. Those of one label add up.
LABELS = {
    "sport": ["sport", "sports"],
    "business": ["business", "finance", "economics"],
    "science": ["science", "technology"],
    "politics": ["politics", "government"],
}
HEADLINES = [
    "Late goal sends the home side into the cup final",
    "Shares fall as the bank reports a loss",
    "Telescope finds water on a distant planet",
    "Parliament votes to hold an early election",
    "How to bake a lemon cake",
]


def main() -> None:
    entries = [{"id": label, "text": word} for label, words in LABELS.items() for word in words]
    with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
        for headline in HEADLINES:
            prompt = f'The headline "{headline}" is from the newspaper\'s section on'
            ranking = engine.rank_sync(prompt, RankParams(candidates=entries, n=2))
            print(f"{headline} (mass {ranking.mass[1]:.3f})")
            for result in ranking.results:
                print(f"{result.probability:9.1%}  {result.entry}")


if __name__ == "__main__":
    main()
