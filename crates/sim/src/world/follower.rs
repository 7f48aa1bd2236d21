//! What a server does while it does not lead.

use std::convert::Infallible;
use std::time::Duration;

use metasrv_ddl::Replica;
use metasrv_kv::{Store, Watchdog};
use tokio::time::sleep;

use super::{LEASE_TTL, World};

const PAUSE: Duration = Duration::from_millis(100);

/// Both are off unless a test asks for them.
#[derive(Clone, Copy, Default)]
pub struct Followers {
    pub keep_catalog: bool,
    /// How often in a thousand looks a follower takes a live leader for dead.
    pub suspicions: u32,
}

/// It lags, and sometimes hangs up, so that a takeover has a tail to read.
pub(super) async fn copy_catalog(world: &World, replica: &mut Replica) -> Infallible {
    loop {
        sleep(PAUSE).await;
        let leader = {
            let state = world.lock();
            state.leader().filter(|_| state.followers.keep_catalog).map(|(_, leader)| leader.clone())
        };
        let Some(mut feed) = leader.map(|leader| leader.feed_replica(&replica.rewind())) else { continue };
        while let Ok(piece) = feed.next().await {
            replica.apply(&piece).expect("a leader's piece is readable");
            let pause = world.lock().random.u32(..8);
            sleep(pause * PAUSE).await;
            if pause == 7 {
                break;
            }
        }
    }
}

pub(super) async fn suspect_wrongly(world: &World, store: &Store) -> Infallible {
    let mut watchdog = Watchdog::new(store.clone(), LEASE_TTL);
    loop {
        sleep(PAUSE).await;
        let (term, suspects) = {
            let mut state = world.lock();
            let rate = state.followers.suspicions;
            (state.leader().map(|(_, leader)| leader.term().number()), rate > 0 && state.chance(rate))
        };
        let Some(term) = term else { continue };
        watchdog.hear(term);
        if suspects && watchdog.suspect(term).await.unwrap_or(false) {
            world.lock().journal.count("wrong suspicion");
        }
    }
}
