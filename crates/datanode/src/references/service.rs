//! The RegionKey service, by which other nodes look up parent rows here.

use metasrv_catalog::region::RegionColumn;
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1;
use metasrv_proto::v1::region_key_service_server::{RegionKeyService, RegionKeyServiceServer};
use metasrv_types::{NodeId, RegionId, Value};
use tonic::{Request, Response, Status};

use super::keys::KeyQuery;
use crate::Datanode;
use crate::service::{rows_status, status};

pub(crate) struct KeyService(Datanode);

impl KeyService {
    pub fn server(node: Datanode) -> RegionKeyServiceServer<Self> {
        RegionKeyServiceServer::new(Self(node)).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

#[tonic::async_trait]
impl RegionKeyService for KeyService {
    async fn find_keys(&self, request: Request<v1::FindKeysRequest>) -> Result<Response<v1::FindKeysResponse>, Status> {
        let v1::FindKeysRequest {
            cluster_id,
            node_id,
            region_id,
            schema_version,
            columns,
            keys,
            change_id,
            statements,
        } = request.into_inner();
        self.0.check_identity(&cluster_id, NodeId(node_id)).await.map_err(status)?;
        let columns = columns.into_iter().map(RegionColumn::try_from).collect::<Result<Vec<_>, _>>()?;
        if keys.iter().any(|key| key.cells.len() != columns.len())
            || (change_id.is_some() && statements.len() != keys.len())
        {
            return Err(Status::invalid_argument("the keys do not match the columns or the statements"));
        }
        // Text that is no value of its type stays null, which no row's key equals.
        let types: Vec<_> = columns.iter().map(|column| column.data_type.unconstrained()).collect();
        let read = |key: v1::RegionRow| {
            let cells = key.into_texts().into_iter().zip(&types);
            cells
                .map(|(text, data_type)| text.and_then(|it| Value::parse(data_type, &it).ok()).unwrap_or(Value::Null))
                .collect()
        };
        let (keys, columns) = (keys.into_iter().map(read).collect(), columns.iter().map(|column| column.id).collect());
        let (region, query) =
            (RegionId(region_id), KeyQuery { version: schema_version, columns, keys, change_id, statements });
        let missing = self.0.missing_keys(region, query).await.map_err(|fault| rows_status(fault, region))?;
        Ok(Response::new(v1::FindKeysResponse { missing }))
    }
}
