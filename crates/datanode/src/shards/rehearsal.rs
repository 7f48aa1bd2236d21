//! Runs files on a shard's real rows, notes what they lock and rewrite, and rolls back.

use std::collections::BTreeMap;

use metasrv_catalog::fleet::{ShardRun, Work};
use metasrv_types::quote_literal as literal;

use super::link::Result;
use super::run::Runner;

/// For each relation that the session holds against writers: whether it holds it against readers too, and its file.
const LOCKS: &str = "
    SELECT relation, bool_or(mode = 'AccessExclusiveLock'), pg_relation_filenode(relation) FROM pg_locks
     WHERE pid = pg_backend_pid() AND locktype = 'relation'
       AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
     GROUP BY relation";

impl Runner<'_> {
    pub(super) async fn rehearse(&self, work: &Work, run: &mut ShardRun) -> Result<()> {
        for (index, part) in work.parts.iter().enumerate() {
            let opening = if index == 0 { "BEGIN;" } else { &self.link.reset };
            self.run_parts(opening, std::slice::from_ref(part), &run.schema, index == 0).await?;
            self.run_deferred_of(&run.schema).await?;
        }
        let locks = self.link.table(&format!("{} {LOCKS}; ROLLBACK", self.link.reset)).await?;
        let locks: BTreeMap<_, _> = locks.into_iter().map(|[table, reads, file]| (table, (reads, file))).collect();
        // After the rollback, tables have their old names and files again, and the new ones are gone.
        let tables = format!(
            "SELECT oid, oid::regclass, pg_relation_filenode(oid) FROM pg_class
              WHERE oid = ANY ({}::oid[]) AND relkind IN ('r', 'p', 'v', 'm') ORDER BY oid::regclass::text",
            literal(&format!("{{{}}}", locks.keys().cloned().collect::<Vec<_>>().join(",")))
        );
        for [table, name, old_file] in self.link.table(&tables).await? {
            let (blocks_reads, new_file) = &locks[&table];
            run.blocks_reads.extend((blocks_reads == "t").then(|| name.clone()));
            run.rewrites.extend((!new_file.is_empty() && *new_file != old_file).then(|| name.clone()));
            run.blocks_writes.push(name);
        }
        Ok(())
    }
}
