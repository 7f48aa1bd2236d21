//! How a database treats text that has no collation, beside `C.UTF-8`.

use crate::session::cells;
use crate::{Error, Session};

/// Only newer versions have the columns that name a provider and its locale.
const QUERY: &str = "
    SELECT provider = 'b' OR (provider = 'c' AND datcollate ~ '^(C|POSIX|C[.](UTF-8|utf8))$'),
           CASE provider WHEN 'b' THEN locale = 'C.UTF-8' WHEN 'c' THEN datctype !~ '^(C$|POSIX$|(az|crh|ku|tr|tt)_)' END,
           (SELECT min(collname::text) FROM pg_catalog.pg_collation WHERE collname IN ('C.utf8', 'C.UTF-8', 'pg_c_utf8'))
      FROM pg_catalog.pg_database d, pg_catalog.to_jsonb(d) facts,
           LATERAL (SELECT coalesce(facts ->> 'datlocprovider', 'c'), facts ->> 'datlocale') own (provider, locale)
     WHERE datname = pg_catalog.current_database()";

/// The collations to name in place of the database's own, where that one differs from `C.UTF-8`.
#[derive(Clone, Debug, Default)]
pub struct Locale {
    pub for_order: Option<String>,
    /// For upper and lower case, and for classes of characters.
    pub for_case: Option<String>,
}

impl Locale {
    pub(crate) async fn read<E>(session: &Session<E>) -> Result<Self, Error> {
        let [has_order, has_case, found] = cells(session.try_rows(QUERY).await?.pop().unwrap_or_default());
        // A server that has no such collation refuses the statements that need one, by this name.
        let for_case = (has_case != "t").then(|| if found.is_empty() { "C.utf8".to_owned() } else { found });
        Ok(Self { for_order: (has_order != "t").then(|| "C".to_owned()), for_case })
    }
}
