//! Text without a collation means the same in a database of any locale.

use metasrv_testing::Postgres;

use crate::rig::{Rig, Storage, assert_has};

async fn results(mut rig: Rig) -> Vec<String> {
    rig.sql(
        "CREATE TABLE t (id int PRIMARY KEY, a text CONSTRAINT early CHECK (a < 'a' OR a >= 'Ä'), j jsonb, r text);
         CREATE UNIQUE INDEX lowered ON t (lower(a))",
    )
    .await;
    rig.put(&["1|B|{\"k\": \"Z\"}|~", "2|ÉΣ|{\"k\": \"b\"}|~"]).await;
    assert_has(rig.refused(&["3|b|{}|~"]).await, "check constraint \"early\"");
    assert_has(rig.refused(&["3|éσ|{}|~"]).await, "unique constraint \"lowered\"");
    rig.sql(
        "UPDATE t SET r = least(a, 'a') || ',' || upper(greatest(lower(a), 'ß')) || ',' || ((j ->> 'k') < 'a')::text
             || ',' || (a BETWEEN 'A' AND 'Z')::text || ',' || (a ILIKE 'éσ')::text || ',' || (a ~ '^[A-Z]+$')::text
             || ',' || ('B' < 'a')::text || ',' || (a > ALL (ARRAY['a', 'f']))::text || ',' || (id < '2')::text",
    )
    .await;
    rig.rows().await
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn plain_text_has_one_order_and_one_case_whatever_the_databases_locale() {
    let expected = results(Rig::sqlite().await).await;
    assert_has(&expected[0], "B,ß,true,true,false,true,true,false,true");
    let server = Postgres::shared();
    for (database, locale) in [("locale_c", "LOCALE 'C'"), ("locale_icu", "LOCALE_PROVIDER icu ICU_LOCALE 'en'")] {
        server.admin_sql("postgres", &format!("CREATE DATABASE {database} OWNER app TEMPLATE template0 {locale}"));
        let storage =
            Storage::Postgres { url: server.url(database), server: server.clone(), database: database.into() };
        assert_eq!(results(Rig::on(storage).await).await, expected, "{locale}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_columns_own_collation_still_wins_over_plain_text() {
    let (server, database) = (Postgres::shared(), "locale_mixed");
    server.admin_sql("postgres", &format!("CREATE DATABASE {database} OWNER app TEMPLATE template0 LOCALE 'C'"));
    let mut rig = Rig::on(Storage::Postgres { url: server.url(database), server, database: database.into() }).await;
    rig.sql("CREATE TABLE t (a text, b text COLLATE \"en-x-icu\", CHECK (upper(a) < b))").await;
    rig.put(&["é|f"]).await;
    assert_has(rig.refused(&["b|a"]).await, "check constraint");
}
