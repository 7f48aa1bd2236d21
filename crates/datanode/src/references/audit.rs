//! Reads a region's rows against its valid foreign keys, for `verify` and `repair`.

use std::collections::BTreeSet;

use metasrv_catalog::region::RegionSchema;
use metasrv_types::RegionId;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::keys::read_row;
use super::lookup::Lookup;
use crate::Datanode;
use crate::engine::TextRow;
use crate::fault::Fault;

impl Datanode {
    /// The names of the keys that some row breaks. A parent that cannot be asked shows in its own report.
    pub(crate) async fn broken_keys(&self, region: RegionId, schema: &RegionSchema) -> Vec<String> {
        // Most regions of a large cluster are empty, so the leader is asked only once there is a row.
        let (rules, broken, silent) = (&OnceCell::new(), &Mutex::new(BTreeSet::new()), &Mutex::new(BTreeSet::new()));
        let check = |page: Vec<TextRow>| async move {
            let rules = rules.get_or_try_init(|| self.current_rules(region, schema)).await?;
            let is_settled = |name| broken.lock().contains(name) || silent.lock().contains(name);
            let references = rules.iter().flat_map(|rules| &rules.of_table.references);
            let open: Vec<_> = references.filter(|it| !it.not_valid && !is_settled(&it.name)).collect();
            if open.is_empty() {
                return Err(Fault::failed("nothing is left to find"));
            }
            for reference in open {
                let is_wanted = |position: usize| reference.columns.contains(&schema.columns[position].id);
                let mut lookup = Lookup::new(reference);
                for (number, texts) in page.iter().enumerate() {
                    let row = read_row(schema, texts, is_wanted)?;
                    lookup.add(number, 0, schema, |position| &row[position]);
                }
                match lookup.missing(self, "").await {
                    Ok(missing) => broken.lock().extend(missing.first().map(|_| reference.name.clone())),
                    Err(_) => silent.lock().extend([reference.name.clone()]),
                }
            }
            Ok(())
        };
        self.visit_rows(region, schema, check).await.ok();
        broken.lock().iter().cloned().collect()
    }
}
