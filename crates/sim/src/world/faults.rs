//! What befalls each call that a server makes: by chance in a simulation, or by a trap that a script has set.

use std::time::Duration;

use metasrv_kv::testing::{Call, CallKind, Fault};

use super::{LEASE_TTL, State};

/// A call by which a leader changes something outside itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Commit,
    Create,
    Drop,
    Prepare,
    Apply,
    Undo,
    Mend,
    /// Any call about a stream job.
    Job,
    /// Any call that moves regions.
    Move,
    /// Any order to a fleet's site.
    Shard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    /// The leader dies, and the call with it.
    CrashBefore,
    /// The leader dies, and the call arrives.
    CrashAfter,
    /// The leader's calls, this one included, are held for so long, while it believes that its lease is renewed.
    Freeze(Duration),
    Network(Fault),
}

pub(crate) struct Trap {
    /// `None` is any effect.
    pub(crate) on: Option<Effect>,
    pub(crate) skip: usize,
    pub(crate) mishap: Mishap,
}

/// Chances in a thousand, for each call. By default nothing goes wrong and no call takes time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weather {
    pub(crate) max_latency_ms: u64,
    pub(crate) store_faults: u32,
    pub(crate) datanode_faults: u32,
    pub(crate) crashes: u32,
    pub(crate) freezes: u32,
}

impl Weather {
    /// Each seed has its own, so that some are calm in one way and wild in another.
    pub(crate) fn random(random: &mut fastrand::Rng) -> Self {
        let mut pick = |choices: [u32; 4]| choices[random.usize(..choices.len())];
        Self {
            max_latency_ms: pick([2, 10, 40, 100]).into(),
            store_faults: pick([0, 10, 40, 100]),
            datanode_faults: pick([0, 40, 150, 300]),
            crashes: pick([0, 10, 30, 60]),
            freezes: pick([0, 0, 10, 30]),
        }
    }
}

impl State {
    pub(crate) fn chance(&mut self, in_a_thousand: u32) -> bool {
        self.random.u32(..1_000) < in_a_thousand
    }

    pub(super) fn store_fault(&mut self, server: usize, call: &Call) -> Fault {
        if call.kind == CallKind::Renew && self.servers[server].lies() {
            return Fault::None;
        }
        self.fault(server, (call.kind == CallKind::Commit).then_some(Effect::Commit), self.weather.store_faults)
    }

    pub(super) fn datanode_fault(&mut self, server: usize, effect: Option<Effect>) -> Fault {
        self.fault(server, effect, self.weather.datanode_faults)
    }

    fn fault(&mut self, server: usize, effect: Option<Effect>, rate: u32) -> Fault {
        if let Some(held) = self.servers[server].held() {
            return held;
        }
        let Some(mishap) = effect.and_then(|effect| self.mishap(effect)) else { return self.network_fault(rate) };
        self.journal.note(format_args!("server {server}: {mishap:?} at {effect:?}"));
        match mishap {
            Mishap::CrashBefore | Mishap::CrashAfter => {
                self.crash(server);
                if mishap == Mishap::CrashAfter { Fault::Late(Duration::ZERO) } else { Fault::LoseRequest }
            }
            Mishap::Freeze(duration) => {
                self.freeze(server, duration, true);
                Fault::DelayRequest(duration)
            }
            Mishap::Network(fault) => fault,
        }
    }

    fn mishap(&mut self, effect: Effect) -> Option<Mishap> {
        if let Some(trap) = self.trap.as_mut().filter(|trap| trap.on.is_none_or(|on| on == effect)) {
            match trap.skip.checked_sub(1) {
                Some(skip) => trap.skip = skip,
                None => return self.trap.take().map(|trap| trap.mishap),
            }
        }
        if self.chance(self.weather.crashes) {
            return Some(if self.random.bool() { Mishap::CrashBefore } else { Mishap::CrashAfter });
        }
        self.chance(self.weather.freezes).then(|| Mishap::Freeze(LEASE_TTL + self.delay()))
    }

    /// From a moment to several leases.
    pub(crate) fn delay(&mut self) -> Duration {
        let longest_ms = [30, 300, 1_000, 4_000][self.random.usize(..4)];
        Duration::from_millis(self.random.u64(1..longest_ms))
    }

    fn network_fault(&mut self, rate: u32) -> Fault {
        if !self.chance(rate) {
            return match self.random.u64(..=self.weather.max_latency_ms) {
                0 => Fault::None,
                ms if ms % 2 == 0 => Fault::DelayReply(Duration::from_millis(ms)),
                ms => Fault::DelayRequest(Duration::from_millis(ms)),
            };
        }
        match self.random.u32(..32) {
            0..4 => Fault::LoseRequest,
            4..10 => Fault::LoseReply,
            10..13 => Fault::DelayRequest(self.delay()),
            13..16 => Fault::DelayReply(self.delay()),
            16..26 => Fault::Late(self.delay()),
            26..30 => Fault::Duplicate,
            30 => Fault::HangBefore,
            _ => Fault::HangAfter,
        }
    }
}
