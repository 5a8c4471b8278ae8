"""What the two FaCT chapters share: the studies that their parameters stand for."""

from typing import TYPE_CHECKING, Any

from xaibook.experiments.studies import Outcome

if TYPE_CHECKING:
    from xaibook.publish.chapter import Chapter


class FactStudies:
    """Runs FaCT's studies on one B-cos network: that of a chapter's parameters, with `changes`."""

    def __init__(self, chapter: "Chapter", **changes: Any) -> None:
        self.chapter = chapter
        self.p = p = chapter.parameters
        self.k = chapter.choose("featured_k", {k: k for k in p.ks})
        self.backbone = {name: getattr(p, name) for name in ("network", "standard", "data", "size", "effort")}
        self.backbone |= {"n_train": p.n_train or None, "n_test": p.n_test or None} | changes

    def bcos(self, *, keep: bool = False) -> Outcome:
        """Convert or load the B-cos network, and score it."""
        return self.chapter.study("bcos", keep=keep, seed=self.p.seed, **self.backbone)

    def run(self, kind: str, **settings: Any) -> Outcome:
        """Run any other study on that network."""
        return self.chapter.study(kind, backbone=self.backbone, seed=self.p.seed, **settings)

    def sae(self, layer: str, k: int | None = None, **changes: Any) -> dict[str, Any]:
        """Return the settings that name the sparse autoencoder at `layer`, with `changes` to its recipe."""
        p = self.p
        size = dict(zip(p.layers, p.sizes, strict=True)).get(layer, p.sizes[-1])
        recipe = {"size": size, "k": k or self.k, "steps": p.steps, "batch": p.vectors, "rate": p.rate}
        return {"layer": layer, "dictionary": recipe | {"held_out": p.held_out} | changes}

    def consistency(self, source: str, **settings: Any) -> Outcome:
        """Score a set of concepts by C²: "fact", "channels", "crp", "craft" or "class_marker"."""
        p = self.p
        settings |= {"craft_photos": p.craft_photos} if source == "craft" else {}
        judge = {"concepts": p.n_concepts, "encoders": p.encoders, "side": p.encoder_side}
        return self.run("consistency", source=source, **judge, **settings)

    def encoders(self) -> list[Outcome]:
        """Measure each encoder's baselines for C²."""
        return [self.run("encoder", encoder=name, side=self.p.encoder_side) for name in self.p.encoders]

    def stability(self, first: dict[str, Any], second: dict[str, Any]) -> float:
        """Train two results of `sae`, match their directions one to one, and return the mean cosine."""
        for settings in (first, second):
            self.run("dictionary", **settings)
        return self.run("stability", **first, other=second["dictionary"]).tables["matches"]["cosine"].mean()


def stage(layer: str) -> str:
    """Title a layer, as "Stage 3" for "layer3"."""
    return layer.replace("layer", "Stage ").replace("_", " ").capitalize()
