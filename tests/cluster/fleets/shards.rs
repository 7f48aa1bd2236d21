//! Joining and leaving.

use super::Fleet;

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn an_empty_shard_gets_the_schema_that_the_first_came_with_and_every_change_since() {
    let schema = format!("CREATE TABLE t (id int PRIMARY KEY, n int);\n{}", include_str!("everything.sql"));
    let mut fleet = Fleet::new(1, &schema);
    let before = fleet.dump(&fleet.databases[0]);
    fleet.add("CREATE TABLE t (id int)").expect(1).says("must have the fleet's schema, or be empty");
    let refused = fleet.databases.pop().unwrap();
    assert_eq!(fleet.postgres.sql(&refused, "SELECT to_regnamespace('metasrv')"), "");
    fleet.cli.sql("CREATE TABLE seeds AS SELECT 1 AS id");
    fleet.add("").expect(0);
    assert_eq!(fleet.dump(&fleet.databases[1]), fleet.dump(&fleet.databases[0]));
    fleet.assert_all("TABLE seeds", "1");

    let url = fleet.postgres.url(&fleet.databases[0]);
    fleet.cli.run(&["shard", "add", "again", "--url", &url]).expect(1).says("shard s0");
    fleet
        .cli
        .run(&["shard", "add", "again", "--url", &format!("{url}?connect_timeout=9")])
        .expect(1)
        .says("same database");
    fleet
        .cli
        .run(&["shard", "add", "x", "--url", "postgres://a:secret@localhost/a"])
        .expect(1)
        .says("holds a password");
    fleet.cluster.cli().sql("CREATE DATABASE other WITH (fleet = true)");
    fleet.cluster.cli().db("other").run(&["shard", "add", "x", "--url", &url]).expect(1).says("another fleet");

    // A copy comes with its original's record.
    fleet.postgres.admin_sql(
        "postgres",
        &format!("DROP DATABASE {refused}; CREATE DATABASE {refused} OWNER app TEMPLATE {}", fleet.databases[0]),
    );
    fleet.cli.sql("DROP TABLE seeds");
    fleet.cli.ok(&["shard", "add", "s2", "--url", &fleet.postgres.url(&refused)]);
    fleet.databases.push(refused);
    fleet.cli.assert_settles();

    fleet.cluster.cli().run(&["sql", "DROP DATABASE app CASCADE"]).expect(1).says("shard remove");
    fleet.cluster.cli().run(&["sql", "CREATE TABLE app.public.t (a int)"]).expect(1).says("is a fleet");
    for (shard, database) in fleet.databases.iter().enumerate() {
        fleet.cli.ok(&["shard", "remove", &format!("s{shard}")]);
        assert_eq!(fleet.dump(database), before);
    }
    fleet.assert_all("SELECT to_regnamespace('metasrv')", "");
    fleet.cli.run(&["sql", "SELECT 1"]).expect(1).says("has no shards");
    fleet.cluster.cli().sql("DROP DATABASE app");
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn schemas_of_one_database_change_together_each_under_its_own_search_path() {
    let fleet = Fleet::new(0, "");
    let database = fleet.postgres.create_database();
    let (url, tenants) = (fleet.postgres.url(&database), ["one", "Two; x", "three"]);
    let add = |tenant| fleet.cli.ok(&["shard", "add", tenant, "--url", &url, "--schema", tenant]);
    tenants[..2].iter().for_each(|tenant| _ = add(tenant));
    fleet.cli.sql(
        "CREATE TABLE t (id serial PRIMARY KEY, parent int REFERENCES t DEFERRABLE INITIALLY DEFERRED, home name);
         CREATE TEMPORARY TABLE scratch AS SELECT current_schema() AS home; PREPARE p AS TABLE scratch;
         INSERT INTO t (parent) VALUES (2); INSERT INTO t (home) TABLE scratch;
         CREATE FUNCTION homes() RETURNS SETOF name LANGUAGE sql SET search_path FROM CURRENT AS 'SELECT home FROM t';
         CREATE VIEW v AS SELECT homes()",
    );
    add(tenants[2]);
    fleet.cli.sql("CREATE INDEX CONCURRENTLY i ON t (home)");
    let on_each =
        |sql: &str| tenants.map(|it| fleet.postgres.sql(&database, &format!("SET search_path = \"{it}\"; {sql}")));
    assert_eq!(on_each("SELECT max(homes::text) FROM v"), tenants);

    fleet.postgres.sql(&database, "UPDATE three.t SET home = NULL");
    let change = "SET CONSTRAINTS ALL IMMEDIATE; DELETE FROM t WHERE id = 1; ALTER TABLE t ALTER home SET NOT NULL";
    fleet.cli.run(&["sql", change]).expect(1).says("shard three");
    assert_eq!(on_each("SELECT count(*) FROM t"), ["2"; 3]);
    fleet.cli.run(&["sql", "--rolling", change]).expect(1).says("shard three");
    assert_eq!(on_each("SELECT count(*) FROM t"), ["1", "1", "2"]);
    fleet.postgres.sql(&database, "UPDATE three.t SET home = 'x'");
    fleet.cli.ok(&["sql", "--rolling", change]);
    fleet.cli.assert_settles();
    fleet.postgres.sql(&database, "DROP INDEX one.i");
    assert_eq!(fleet.states(), ["drifted", "current", "current"]);
}
