//! The framework's behaviour, through its public API, on virtual time.

mod children;
mod control;
mod crashes;
mod example;
mod history;
mod lifecycle;
mod limits;
mod locks;
mod observing;
mod poison;
mod recovery;
mod sagas;
mod support;
mod upgrades;
