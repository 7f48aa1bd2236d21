//! A real datanode, driven over gRPC with changes that the planner makes from SQL.

/// Declares each `async fn(Rig)` as one test on each engine.
macro_rules! on_both_engines {
    ($(async fn $name:ident($($rig:ident)+) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn run($($rig)+: Rig) $body

            #[tokio::test]
            async fn sqlite() {
                run(Rig::sqlite().await).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL: run scripts/test"]
            async fn postgres() {
                run(Rig::postgres().await).await;
            }
        }
    )*};
}

mod agreement;
mod alter;
mod crash;
mod drift;
mod fencing;
mod postgres;
mod prepared;
mod rig;
mod rows;
mod serving;
mod sqlite;
