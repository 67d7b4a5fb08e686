import pytest
from sqlalchemy import select

from node.accounts.audit import Actor
from node.accounts.users import Authentication, add_user, authenticate_user, remove_user
from node.errors import NodeError
from node.storage.database.accounts import Role, UserRow


def add_reader(database, name="ada", password="long enough", full_name=""):
    with database.write() as session:
        add_user(session, name, password, role=Role.READER, full_name=full_name, by=Actor("test"))


def test_authenticate_user_accepts_only_password_of_stored_hash(database):
    add_reader(database, "Ada", "pässword one")
    user = authenticate_user(database, "ada", "pässword one").user
    assert user
    assert user.password_hash.startswith("$argon2id$")
    assert not authenticate_user(database, "ada", "pässword two").user
    assert authenticate_user(database, "nobody", "pässword one") == Authentication()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "ADA"}, "already a user ada"),
        ({"name": "two words"}, "a user's name"),
        ({"name": ""}, "a user's name"),
        ({"name": "ben", "password": "short"}, "8 to 256 characters"),
        ({"name": "ben", "full_name": "two\nlines"}, "a full name"),
    ],
)
def test_add_user_rejects_invalid_input(database, arguments, message):
    add_reader(database)
    with pytest.raises(NodeError, match=message):
        add_reader(database, **arguments)
    with database.read() as session:
        assert session.scalars(select(UserRow.name)).all() == ["ada"]


def test_remove_user_rejects_unknown_name(database):
    with pytest.raises(NodeError, match="no user 'ben'"), database.write() as session:
        remove_user(session, "ben", by=Actor("test"))
