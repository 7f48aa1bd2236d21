//! Why a run cannot start. Once it has, it ends with a [`Terminal`](crate::Terminal).

use snafu::Snafu;

use crate::limits::MAX_POOL_NAME_BYTES;

#[derive(Debug, Snafu)]
#[snafu(visibility(pub(crate)))]
pub enum Error {
    #[snafu(display("cannot run the query: {reason}"))]
    Statement { reason: String },
    #[snafu(display("a pool's name has 1 to {MAX_POOL_NAME_BYTES} letters, digits, - and _, and {name:?} does not"))]
    PoolName { name: String },
    #[snafu(display(
        "the clickhouse engine needs a worker, and PATH has neither a `clickhouse` with a local mode nor `chdb`. \
         Run: pip install chdb"
    ))]
    NoWorker,
}
