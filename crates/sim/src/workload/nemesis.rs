//! Trouble that comes at its own time, and not with a call.

use metasrv_catalog::region::RegionErrorKind;
use metasrv_types::NodeId;

use super::Workload;
use crate::world::LEASE_TTL;
use crate::{Effect, Refusal};

impl Workload<'_> {
    pub(crate) async fn nemesis(&self) {
        let max_pause_ms = [400, 1_500, 6_000][self.draw(3)];
        loop {
            self.idle(max_pause_ms).await;
            match self.draw(16) {
                0 => self.any_leader().await.term().resign().await,
                1..3 => self.strike_leader(),
                3 => self.cluster.swap_addresses(self.any_node(), self.any_node()),
                _ => self.strike_node(self.any_node()),
            }
        }
    }

    /// Ends the trouble of every node but a lost one.
    pub(crate) fn restore_nodes(&self) {
        for node in &mut self.cluster.world.lock().nodes {
            (node.up, node.refusal) = (Some(node.id) != self.lost_node.get(), None);
        }
    }

    pub(super) fn any_node(&self) -> NodeId {
        let nodes = self.cluster.world.lock().nodes.len();
        NodeId(1 + self.draw(nodes) as u64)
    }

    pub(super) fn any_node_but(&self, node: NodeId) -> NodeId {
        std::iter::repeat_with(|| self.any_node()).find(|other| *other != node).expect("there are several")
    }

    fn strike_leader(&self) {
        let mut state = self.cluster.world.lock();
        let Some((server, _)) = state.leader() else { return };
        state.journal.note(format_args!("server {server} crashes or freezes"));
        let duration = LEASE_TTL + state.delay();
        match state.random.u32(..3) {
            0 => state.crash(server),
            kind => state.freeze(server, duration, kind == 1),
        }
    }

    /// A node in trouble recovers, and a sound one gets into trouble.
    fn strike_node(&self, id: NodeId) {
        use {Effect::*, RegionErrorKind::*};
        let refusals = [
            (Create, Failed),
            (Prepare, BadData),
            (Prepare, Busy),
            (Apply, Failed),
            (Apply, Failed),
            (Apply, Busy),
            (Undo, Failed),
            (Drop, Failed),
            (Mend, Failed),
            (Job, BadData),
            (Move, BadData),
        ];
        let refusal = refusals.get(self.draw(refusals.len() * 3 / 2));
        let (for_good, is_killed) = (self.draw(6) == 0, self.draw(2) == 0);
        let mut state = self.cluster.world.lock();
        let node = state.node(id);
        if self.lost_node.get() == Some(id) {
            return;
        } else if !node.up || node.refusal.is_some() {
            (node.up, node.refusal) = (true, None);
        } else if let Some(&(effect, kind)) = refusal {
            node.refusal = Some(Refusal { effect, region: None, kind });
        } else {
            node.up = false;
            // Otherwise it is frozen, and its actors come back with it.
            if is_killed {
                node.lose_memory();
            }
            self.lost_node.set(self.lost_node.get().or(for_good.then_some(id)));
            node.lost = self.lost_node.get() == Some(id);
        }
        let (up, refusal, lost) = (node.up, node.refusal, self.lost_node.get() == Some(id));
        state.journal.note(format_args!("node {id}: up {up}, lost {lost}, refuses {refusal:?}"));
    }
}
