//! One server's end of the memory store, where every write that applies is shown to the ledger.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_kv::backend::{Claim, Keys, Leader, Lease, LeaseId, Page, Read, Transaction};
use metasrv_kv::{Backend, Bytes, Result};

use super::ledger::LIVE;
use super::{Sabotage, State, World};

pub(crate) struct Observed {
    pub(crate) world: World,
    pub(crate) server: usize,
    pub(crate) memory: Arc<dyn Backend>,
}

impl Observed {
    fn has(&self, sabotage: Sabotage) -> bool {
        self.world.lock().sabotage == Some(sabotage)
    }

    /// Without the fence the ledger's copy is the store, since the memory back end cannot be made to skip its check.
    fn read_copy(&self, keys: &Keys) -> Page {
        let wanted = |key: &String| match keys {
            Keys::One(one) => key == one,
            Keys::Range { prefix, from, .. } => key.starts_with(prefix) && key >= from,
        };
        let mut page = Page::default();
        let state = self.world.lock();
        page.entries
            .extend(state.ledger.copy.iter().filter(|(key, _)| wanted(key)).map(|(k, v)| (k.clone(), v.clone())));
        page.snapshot = Some(Arc::new(()));
        page
    }
}

fn forget_held_locks(page: &mut Page) {
    for (_, record) in page.entries.iter_mut().filter(|(key, _)| key.starts_with(LIVE)) {
        *record =
            Bytes::from(String::from_utf8_lossy(record).replace(r#""holds_locks":true"#, r#""holds_locks":false"#));
    }
}

/// It spares the cluster's first commit and every create, without which little else would run.
fn without_an_edit(transaction: &Transaction) -> Option<Arc<Transaction>> {
    let edits: Vec<_> = transaction.ops.iter().filter(|(key, _)| key.starts_with("data/ddl/object/")).collect();
    let is_later_version = |value: &Bytes| {
        str::from_utf8(value).is_ok_and(|it| it.starts_with(r#"{"table":"#) && !it.contains(r#""version":1,"#))
    };
    let (left_out, _) =
        edits.iter().find(|(_, value)| edits.len() > 1 && value.as_ref().is_some_and(is_later_version))?;
    let mut incomplete = transaction.clone();
    incomplete.ops.retain(|(key, _)| key != left_out);
    Some(Arc::new(incomplete))
}

#[async_trait]
impl Backend for Observed {
    async fn leader(&self) -> Result<Option<Leader>> {
        self.memory.leader().await
    }

    async fn vacancy(&self) -> Result<bool> {
        self.memory.vacancy().await
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        self.memory.grant(ttl).await
    }

    async fn elect(&self, lease: LeaseId, address: &str) -> Result<Option<u64>> {
        let term = self.memory.elect(lease, address).await?;
        if let Some(term) = term {
            let mut state = self.world.lock();
            state.ledger.last_term = term;
            state.journal.note(format_args!("server {} is elected for term {term}", self.server));
        }
        Ok(term)
    }

    async fn renew(&self, claim: Claim) -> Result<()> {
        if self.world.lock().servers[self.server].lies() {
            return Ok(());
        }
        self.memory.renew(claim).await
    }

    async fn release(&self, lease: LeaseId) -> Result<()> {
        self.memory.release(lease).await
    }

    async fn depose(&self, term: u64) -> Result<()> {
        self.memory.depose(term).await
    }

    async fn commit(&self, claim: Claim, transaction: &Arc<Transaction>) -> Result<()> {
        let incomplete = self.has(Sabotage::IncompleteCommit).then(|| without_an_edit(transaction)).flatten();
        let transaction = incomplete.as_ref().unwrap_or(transaction);
        if !self.has(Sabotage::NoStoreFence) {
            let fenced = |_: &_| self.world.lock().journal.count("commit fenced");
            self.memory.commit(claim, transaction).await.inspect_err(fenced)?;
        }
        let State { ledger, journal, .. } = &mut *self.world.lock();
        ledger.record(claim.term, transaction, journal);
        Ok(())
    }

    async fn read(&self, claim: Claim, read: &Read) -> Result<Option<Page>> {
        if self.has(Sabotage::NoStoreFence) {
            return Ok(Some(self.read_copy(&read.keys)));
        }
        let mut page = self.memory.read(claim, read).await?;
        if self.has(Sabotage::NoLockRestoration) {
            page.iter_mut().for_each(forget_held_locks);
        }
        Ok(page)
    }

    async fn peek(&self, keys: &Keys) -> Result<Page> {
        self.memory.peek(keys).await
    }

    async fn pass_term(&self, claim: Claim, term: u64) -> Result<()> {
        self.memory.pass_term(claim, term).await
    }
}
