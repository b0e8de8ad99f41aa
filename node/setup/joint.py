"""Whether a node shares out its noise, by the consortium's terms and the hospital's own consent."""

from wardmesh.models.privacy.joint import usual_colluders
from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.registry import strategy_named
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.setup.settings import JointTerms, Privacy
from wardmesh.streams.errors import InputError


def agreed(setup: Setup) -> bool:
    """Whether both files ask for joint noise, and the node keeps the guarantee."""
    return bool(setup.consortium.joint_noise and setup.config.privacy.joint_noise and setup.guaranteed)


def terms_in_force(setup: Setup) -> JointTerms | None:
    """None where the node adds its own noise, as each of two members does. One alone waits for more."""
    return setup.consortium.joint_noise if agreed(setup) and len(setup.roster) != 2 else None


def require_acceptable(setup: Setup) -> None:
    terms, privacy = setup.consortium.joint_noise, setup.config.privacy
    if not (terms and agreed(setup)):
        return
    where = f"{setup.folder.consortium}: joint_noise"
    if not strategy_named(setup.consortium.strategy).joins_noise:
        raise InputError(
            f"{where}: strategy {setup.consortium.strategy!r} cannot share out its noise; use replay"
        )
    fewer = terms.colluders is not None and terms.colluders < (privacy.colluders or 0)
    for key, looser in (
        ("epsilon", terms.epsilon > privacy.epsilon),
        ("delta", terms.delta > privacy.delta),
        ("colluders", fewer),
    ):
        if looser:
            raise InputError(
                f"{where}.{key} = {getattr(terms, key):g} is looser than this hospital's "
                f"{getattr(privacy, key):g} in {setup.folder.config}; agree on stricter terms, or set "
                "joint_noise = false there"
            )


def colluders(setup: Setup, most_members: int) -> int:
    """A file that names no number stands for a third of the largest roster that the node has had."""
    terms, usual = setup.consortium.joint_noise, usual_colluders(max(most_members, len(setup.roster)))
    named = terms.colluders if terms else None, setup.config.privacy.colluders
    return max(usual if each is None else each for each in named)


def window_budget(setup: Setup, terms: JointTerms) -> Budget:
    """It follows from the terms and the schema alone, so it is the same at every member."""
    privacy = Privacy(epsilon=terms.epsilon, delta=terms.delta, distinct_patients=not setup.schema.patient)
    return privacy.budget_for(setup.schema, strategy_named(setup.consortium.strategy))
