"""Statements on stored responses. A turn stays for as long as its own response or a later turn does."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, exists, func, literal, select

from warmroute.storage.schema import response_turns as turns
from warmroute.storage.schema import responses, upsert

Turn = tuple[str, bytes]  # the id of the response that added it, and its items

_IS_RESPONSE = (responses.c.owner == bindparam("holder")) & (responses.c.id == bindparam("name"))
_IS_TURN = (turns.c.owner == bindparam("holder")) & (turns.c.id == bindparam("name"))
_IS_CHILD = (turns.c.owner == bindparam("holder")) & (turns.c.parent_id == bindparam("name"))
_IS_LIVE = responses.c.expires_unix_s > bindparam("now")

_RECORD = select(responses.c.record).where(_IS_RESPONSE, _IS_LIVE)
_LINKS = select(turns.c.parent_id, turns.c.first_id).where(_IS_TURN)
_IS_NEEDED = select(exists().where(_IS_CHILD) | exists().where(_IS_RESPONSE))
_DELETE_RESPONSE = responses.delete().where(_IS_RESPONSE)
_DELETE_TURN = turns.delete().where(_IS_TURN)
_EXPIRED = select(responses.c.owner, responses.c.id).where(~_IS_LIVE).limit(bindparam("count"))
_LOCK = select(func.pg_advisory_xact_lock(func.hashtext(bindparam("first_id"))))

_columns = turns.c.id, turns.c["items"], turns.c.parent_id
_newer = select(*_columns, literal(0).label("age")).where(_IS_TURN).cte(recursive=True)
_is_parent = (turns.c.owner == bindparam("holder")) & (turns.c.id == _newer.c.parent_id)
_lineage = _newer.union_all(select(*_columns, _newer.c.age + 1).where(_is_parent))
_CONVERSATION = select(_lineage.c.id, _lineage.c["items"]).order_by(_lineage.c.age.desc())


def add_response(
    connection: Connection,
    owner: str,
    response_id: str,
    record: bytes,
    conversation: Sequence[Turn],
    expires_unix_s: float,
) -> None:
    """Writes only the turns that the database lacks. Adding a response again does no harm."""
    ids = [turn_id for turn_id, _ in conversation]
    first_id = ids[0] if ids else response_id
    _lock(connection, first_id)
    upsert(connection, responses, [(owner, response_id, expires_unix_s, record)])
    for index in reversed(range(len(ids))):
        if connection.execute(_LINKS, {"holder": owner, "name": ids[index]}).first():
            break
        parent_id = ids[index - 1] if index else None
        upsert(connection, turns, [(owner, ids[index], parent_id, first_id, conversation[index][1])])


def read_record(connection: Connection, owner: str, response_id: str, now_unix_s: float) -> bytes | None:
    return connection.execute(_RECORD, {"holder": owner, "name": response_id, "now": now_unix_s}).scalar()


def read_conversation(
    connection: Connection, owner: str, response_id: str, now_unix_s: float
) -> tuple[bytes, list[Turn]] | None:
    """A response's record and turns. The record is read last: if it is still there, no turn was deleted
    meanwhile.
    """
    rows = connection.execute(_CONVERSATION, {"holder": owner, "name": response_id}).all()
    record = read_record(connection, owner, response_id, now_unix_s)
    return None if record is None else (record, [(turn_id, items) for turn_id, items in rows])


def delete_response(connection: Connection, owner: str, response_id: str, now_unix_s: float) -> bool:
    """Returns whether there was such a response, not yet expired."""
    was_live = read_record(connection, owner, response_id, now_unix_s) is not None
    which = {"holder": owner, "name": response_id}
    if links := connection.execute(_LINKS, which).first():
        _lock(connection, links.first_id)
    connection.execute(_DELETE_RESPONSE, which)
    while links and not connection.execute(_IS_NEEDED, which).scalar():
        connection.execute(_DELETE_TURN, which)
        which["name"] = links.parent_id
        links = connection.execute(_LINKS, which).first()
    return was_live


def expired_responses(connection: Connection, now_unix_s: float, count: int) -> list[tuple[str, str]]:
    """Each one's owner and id."""
    return [(row.owner, row.id) for row in connection.execute(_EXPIRED, {"now": now_unix_s, "count": count})]


def _lock(connection: Connection, first_id: str) -> None:
    """Locks a conversation, so that its turns are not deleted while it is continued. SQLite has only one
    writer anyway.
    """
    if connection.dialect.name != "sqlite":
        connection.execute(_LOCK, {"first_id": first_id})
