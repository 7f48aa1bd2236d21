//! A table's row rules. A node asks the leader at the first write to a version, and keeps them.

use std::sync::Arc;

use metasrv_catalog::region::{RegionSchema, RowRules};
use metasrv_proto::limits::FIRST_TRIAL_REGION;
use metasrv_proto::v1::GetRowRulesRequest;
use metasrv_types::{RegionId, Router};
use tokio::time::timeout;
use tonic::Code;

use crate::Datanode;
use crate::directory::Directory;
use crate::fault::{Fault, Result};
use crate::limits::{KEPT_ROW_RULES, PEER_LOOKUP_TIMEOUT};

pub(super) struct Rules {
    pub of_table: RowRules,
    pub router: Router,
}

impl Datanode {
    pub(super) fn kept_rules(&self, schema: &RegionSchema) -> Option<Arc<Rules>> {
        self.references().rules.lock().get(&schema.table).filter(|it| it.of_table.version == schema.version).cloned()
    }

    /// `None` where there is nobody to ask: on a node without servers, and for the regions of `metasrv conformance`.
    pub(super) async fn current_rules(&self, region: RegionId, schema: &RegionSchema) -> Result<Option<Arc<Rules>>> {
        let leader = self.references().directory.get().and_then(Directory::leader);
        let Some(leader) = leader.filter(|_| region.0 < FIRST_TRIAL_REGION) else { return Ok(None) };
        let request = GetRowRulesRequest { cluster_id: self.admission().cluster_id, region_id: region.0 };
        let unanswered =
            |cause: String| Fault::busy(format!("its node must ask the leader for the table's rules: {cause}"));
        let answer = timeout(PEER_LOOKUP_TIMEOUT, leader.row_rules(request)).await;
        let of_table = match answer.map_err(|_| unanswered("no leader answers".to_owned()))? {
            Ok(rules) => RowRules::try_from(rules).map_err(Fault::failed)?,
            Err(error) if error.code() == Some(Code::NotFound) => {
                return Err(Fault::Stale("no table has it".to_owned()));
            }
            Err(error) => return Err(unanswered(error.to_string())),
        };
        if (of_table.table, of_table.version) != (schema.table, schema.version) {
            let message = format!("its schema version is {}, and the catalog has {}", schema.version, of_table.version);
            return Err(Fault::Stale(message));
        }
        let columns: Vec<_> = schema.columns.iter().map(|column| (column.name.as_str(), &column.data_type)).collect();
        let rules = Arc::new(Rules { router: of_table.partition.router(&columns).map_err(Fault::failed)?, of_table });
        let mut kept = self.references().rules.lock();
        if kept.len() >= KEPT_ROW_RULES {
            kept.clear();
        }
        if !rules.of_table.is_provisional {
            kept.insert(schema.table, rules.clone());
        }
        Ok(Some(rules))
    }
}
