"""What the two FaCT chapters share: the studies that their parameters stand for."""

from typing import TYPE_CHECKING, Any

from xaibook.experiments.studies import Outcome

if TYPE_CHECKING:
    from xaibook.publish.chapter import Chapter

Settings = dict[str, Any]
CLOSE = 0.02  # in held-out accuracy


class FactStudies:
    """Runs FaCT's studies on one B-cos network: that of a chapter's parameters, with `changes`.

    Args:
        chapter: It has the parameters.
        held_out: The training images that choose among checkpoints and SAEs, if not the chapter's count.
        like: Other studies, whose sweeps then choose each SAE's size and learning rate here too.
        changes: Settings of the "bcos" study.
    """

    def __init__(
        self,
        chapter: "Chapter",
        held_out: int | None = None,
        like: "FactStudies | None" = None,
        **changes: Any,
    ) -> None:
        self.chapter = chapter
        self.p = p = chapter.parameters
        self.k = chapter.choose("featured_k", {k: k for k in p.ks})
        self.held_out = p.held_out if held_out is None else held_out
        names = "network", "standard", "data", "size", "effort", "end_to_end"
        self.backbone = {name: getattr(p, name) for name in names}
        self.backbone |= {"n_train": p.n_train or None, "n_test": p.n_test or None} | changes
        self.like = like
        self._sweeps: dict[str, dict[tuple[int, float], Outcome]] = {}

    def bcos(self, *, keep: bool = False) -> Outcome:
        """Convert or load the B-cos network, and score it."""
        return self.chapter.study("bcos", keep=keep, seed=self.p.seed, **self.backbone)

    def run(self, kind: str, **settings: Any) -> Outcome:
        """Run any other study on that network."""
        return self.chapter.study(kind, backbone=self.backbone, seed=self.p.seed, **settings)

    def sweep(self, layer: str) -> dict[tuple[int, float], Outcome]:
        """Train the candidates for a layer's SAE, and return them by size and learning rate, best first.

        They are the layer's size and its half, and then the better of those at a third of the rate. Of those
        within two points of the best held-out accuracy, the first has the smallest share of dead concepts,
        which are active on no test image. With no sweep there are none.
        """
        if layer not in self._sweeps and self.p.sweep and self.held_out and not self.like:
            tried = {}

            def train(size: int, rate: float) -> None:
                tried[size, rate] = self.run("dictionary", **self._recipe(layer, size=size, rate=rate))

            def ranked() -> list[tuple[int, float]]:
                accuracy = {choice: run.facts["held_out"] for choice, run in tried.items()}
                behind = {choice: max(max(accuracy.values()) - x, CLOSE) for choice, x in accuracy.items()}
                return sorted(tried, key=lambda choice: (behind[choice], dead_share(tried[choice])))

            size = self._recipe(layer)["dictionary"]["size"]
            train(size // 2, self.p.rate)
            train(size, self.p.rate)
            train(ranked()[0][0], float(f"{self.p.rate / 3:.2g}"))
            self._sweeps[layer] = {choice: tried[choice] for choice in ranked()}
        return self._sweeps.get(layer, {})

    def sae(self, layer: str, k: int | None = None, **changes: Any) -> Settings:
        """Return the settings that name the sparse autoencoder chosen at `layer`, with `changes` to them."""
        best = dict(zip(["size", "rate"], next(iter((self.like or self).sweep(layer)), ()), strict=False))
        return self._recipe(layer, **best | {"k": k or self.k} | changes)

    def seeds(self, layer: str) -> list[Settings]:
        """Return `sae` once for each of the chapter's seeds."""
        return [self.sae(layer), *(self.sae(layer, start=start) for start in range(1, self.p.n_seeds))]

    def consistency(self, source: str, **settings: Any) -> Outcome:
        """Score a set of concepts by C²: "fact", "channels", "crp", "craft" or "class_marker"."""
        p = self.p
        settings |= {"craft_photos": p.craft_photos} if source == "craft" else {}
        judge = {"concepts": p.n_concepts, "encoders": p.encoders, "side": p.encoder_side}
        return self.run("consistency", source=source, **judge | settings)

    def sets(self, layers: list[str], **settings: Any) -> dict[tuple[str, str], list[Outcome]]:
        """Score "FaCT", in each seed, and the "Channels" at each of `layers`."""
        sets = {}
        for layer in layers:
            sets["FaCT", layer] = [self.consistency("fact", **sae, **settings) for sae in self.seeds(layer)]
            sets["Channels", layer] = [self.consistency("channels", layer=layer, **settings)]
        return sets

    def encoders(self) -> list[Outcome]:
        """Measure each encoder's baselines for C²."""
        return [self.run("encoder", encoder=name, side=self.p.encoder_side) for name in self.p.encoders]

    def stability(self, first: Settings, second: Settings) -> float:
        """Train two results of `sae`, match their directions one to one, and return the mean cosine."""
        for settings in (first, second):
            self.run("dictionary", **settings)
        return self.run("stability", **first, other=second["dictionary"]).tables["matches"]["cosine"].mean()

    def _recipe(self, layer: str, **changes: Any) -> Settings:
        p = self.p
        size = dict(zip(p.layers, p.sizes, strict=True)).get(layer, p.sizes[-1])
        recipe = {"size": size, "k": self.k, "steps": p.steps, "batch": p.vectors, "rate": p.rate}
        return {"layer": layer, "dictionary": recipe | {"held_out": self.held_out} | changes}


def dead_share(sae: Outcome) -> float:
    """Return the share of an SAE's concepts that are active on no test image."""
    return float((sae.tables["concepts"]["active"] == 0).mean())


def stage(layer: str) -> str:
    """Title a layer, as "Stage 3" for "layer3"."""
    return layer.replace("layer", "Stage ").replace("_", " ").capitalize()
