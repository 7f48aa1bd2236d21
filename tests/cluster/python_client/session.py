"""Creates tables until the leader has changed, and checks what the watches and the refusals say."""

import sys
from itertools import count

import metasrv
from metasrv.v1.cluster_pb2 import GetLeaderRequest, GetLeaderResponse

servers, flags = sys.argv[1], dict(zip(sys.argv[2::2], sys.argv[3::2], strict=True))
tls = metasrv.Tls(flags["--tls-ca"], flags["--tls-cert"], flags["--tls-key"])
with open(flags["--token-file"]) as file:
    client = metasrv.Client(servers, tls=tls, token=file.read())


def reason_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except metasrv.Error as error:
        return error.reason


def term():
    return client.call("ClusterService/GetLeader", GetLeaderRequest(), GetLeaderResponse).leader.term


first = client.sql("CREATE TABLE t (id int)", request_id="first")
assert client.sql("CREATE TABLE t (id int)", request_id="first").id == first.id
assert reason_of(client.sql, "CREATE TABLE t (id int)") == "ALREADY_EXISTS"
assert reason_of(client.sql, "DROP TABLE t", request_id="first") == "REQUEST_ID_REUSED"
assert reason_of(client.sql, "CREATE TABEL " + "語" * 5000) == "SYNTAX_ERROR"
assert reason_of(lambda: client.wait(client.sql("DROP TABLE none", wait=False).id)) == "NOT_FOUND"
assert reason_of(client.submit, "Tenant", {}) == "NOT_FOUND"
assert reason_of(metasrv.Client(servers, tls=tls).table, "t") == "UNAUTHENTICATED"

catalog, procedures, first_term, made = client.watch_catalog(), client.watch_procedures(), term(), {}
assert next(catalog).reset and not next(procedures).HasField("procedure")
for number in count():
    is_last = term() > first_term
    made[f"t{number}"] = client.sql(f"CREATE TABLE t{number} (id int)").id
    print("under way")
    if is_last:
        break

tables, ended = [], []
while len(tables) < len(made):
    tables += [edit.put.table.name.name for edit in next(catalog).edits if edit.put.HasField("table")]
while len(ended) < len(made):
    ended += [it.id for it in [next(procedures).procedure] if it.HasField("finished_at")]
assert (tables, ended) == (list(made), list(made.values())), (tables, ended, made)
