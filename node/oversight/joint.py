"""Joint noise as an operator and a privacy officer see it: its terms, its assumption, and its alarms."""

from collections.abc import Iterator

from pydantic import BaseModel

from wardmesh.models.privacy.joint import FEWEST_MEMBERS, Thresholds, epsilon_alone
from wardmesh.models.privacy.ledger import Budget
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.setup.joint import agreed, colluders
from wardmesh.node.store import facts
from wardmesh.node.store.database import Database
from wardmesh.node.store.sharing import joint


class JointStanding(BaseModel):
    """What the next joint window would be, with every member in it."""

    members: int
    colluders: int
    epsilon: float
    epsilon_if_more_collude: float | None
    """None while the members are too few for a window."""
    window_open: bool
    backfill_waiting: bool
    told: str
    """The same in words."""


def read_joint(setup: Setup, database: Database) -> JointStanding | None:
    """None unless both the consortium and this hospital have chosen joint noise."""
    if not agreed(setup):
        return None
    privacy, members = setup.config.privacy, len(setup.roster)
    bears = colluders(setup, joint.MOST_MEMBERS.get(database))
    alone = None
    if members >= max(FEWEST_MEMBERS, bears + 1):
        alone = epsilon_alone(Budget(privacy.epsilon, privacy.delta), Thresholds(members, bears).honest)
        told = (
            f"on: ε = {privacy.epsilon:.3g} if at most {bears} of the {members} members collude or deviate, "
            f"and ε = {alone:.3g} if more do"
        )
    elif members == 2:
        told = f"on, but it needs {FEWEST_MEMBERS} members; each of two adds its own noise"
    else:
        told = f"on, but records wait until the roster has {max(FEWEST_MEMBERS, bears + 1)} members"
    return JointStanding(
        members=members,
        colluders=bears,
        epsilon=privacy.epsilon,
        epsilon_if_more_collude=alone,
        window_open=bool(joint.JOINED.get(database)),
        backfill_waiting=facts.BACKFILLING.get(database),
        told=told,
    )


def joint_alarms(setup: Setup, database: Database, running: bool) -> Iterator[tuple[str, str]]:
    if setup.consortium.joint_noise and setup.guaranteed and not setup.config.privacy.joint_noise:
        remedy = "to consent, set joint_noise = true under [privacy] in node.toml"
        yield "joint_consent", f"the consortium uses joint noise, and this node adds its own; {remedy}"
    if running and (outlook := joint.OUTLOOK.get(database)) and outlook["needed"]:
        lacking = [f"{name} {why}" for name, why in outlook["missing"].items()]
        cause = "; ".join(lacking) or f"the roster has {len(setup.roster)}"
        yield "joint_missing", f"records wait, as a joint window needs {outlook['needed']} members: {cause}"
    if trouble := joint.TROUBLE.get(database):
        yield "joint_window", f"in the last joint window, {trouble}; ask the members to check their nodes"
    if joint.DOUBTED.get(database):
        remedy = "the mesh model leaves it out; ask the members to check their labels and mappings"
        yield "joint_model", f"this hospital's patients contradict the joint model, so {remedy}"
