//! A real datanode, driven over gRPC with changes that the planner makes from SQL.

/// Runs each named `async fn(Rig)` as one test on each engine.
macro_rules! on_both_engines {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use crate::rig::Rig;

            #[tokio::test]
            async fn sqlite() {
                super::$name(Rig::sqlite().await).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL: run scripts/test"]
            async fn postgres() {
                super::$name(Rig::postgres().await).await;
            }
        }
    )*};
}

mod agreement;
mod alter;
mod constraints;
mod crash;
mod drift;
mod fencing;
mod full_disk;
mod logical;
mod postgres;
mod postgres_changes;
mod prepared;
mod rig;
mod rows;
mod serving;
mod sqlite;
mod staging;
mod state;
mod steps;
mod trial;
