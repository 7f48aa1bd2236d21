//! ProcedureService.

use async_trait::async_trait;
use metasrv_catalog::Table;
use metasrv_ddl::Leader;
use metasrv_procedure::{Cancellation, Filter};
use metasrv_proto::status::Reason;
use metasrv_proto::v1::procedure_service_server::ProcedureService;
use metasrv_proto::v1::{self, CancelOutcome, ControlProcedureRequest, ControlProcedureResponse};
use metasrv_types::QualifiedName;
use prost::Message;
use tonic::Request;

use super::api::{Api, Reply, Stream, take_page};
use super::refusal::{Refusal, Result, invalid};
use super::submit::{Wait, who_asks};
use super::view;
use crate::limits::{DEFAULT_PAGE_PROCEDURES, MAX_INPUT_BYTES, MAX_PAGE_PROCEDURES, MAX_UNARY_PAGE_BYTES, PAGE_BYTES};

#[async_trait]
impl ProcedureService for Api {
    type WatchProceduresStream = Stream<v1::WatchProceduresResponse>;
    type ExportProceduresStream = Stream<v1::ExportProceduresResponse>;
    type ListLocksStream = Stream<v1::ListLocksResponse>;
    type ListPoisonsStream = Stream<v1::ListPoisonsResponse>;

    async fn submit_procedure(&self, request: Request<v1::SubmitProcedureRequest>) -> Reply<v1::SubmitResponse> {
        let v1::SubmitProcedureRequest { r#type, input_json, options } = request.into_inner();
        if input_json.len() > MAX_INPUT_BYTES {
            return Err(Refusal::new(Reason::TooLarge, format!("the input is over {MAX_INPUT_BYTES} bytes")).into());
        }
        let input = serde_json::from_str(if input_json.is_empty() { "{}" } else { &input_json });
        let input = input.map_err(|error| invalid(format!("the input is not JSON: {error}")))?;
        self.submit(options, |leader, origin| async move { leader.submit_own(&r#type, input, origin).await }).await
    }

    async fn get_procedure(&self, request: Request<v1::GetProcedureRequest>) -> Reply<v1::GetProcedureResponse> {
        self.call(|services| async move {
            let procedure = services.leader.procedures().get(request.get_ref().id.parse()?).await?;
            Ok(v1::GetProcedureResponse { procedure: Some(view::procedure_in_full(&procedure)) })
        })
        .await
    }

    async fn list_procedures(&self, request: Request<v1::ListProceduresRequest>) -> Reply<v1::ListProceduresResponse> {
        self.call(|services| async move {
            let filter = read_filter(&services.leader, request.into_inner())?;
            let found = services.leader.procedures().list(&filter).await?;
            // The filter asks for one more than a page, to learn whether another follows.
            let mut page = found.iter().take(filter.limit - 1).map(|info| view::procedure(info));
            let procedures = take_page(&mut page, MAX_UNARY_PAGE_BYTES);
            let last = found[..procedures.len()].last().filter(|_| found.len() > procedures.len());
            let next_page_token = last.map(|info| info.sequence.to_string()).unwrap_or_default();
            Ok(v1::ListProceduresResponse { procedures, next_page_token })
        })
        .await
    }

    async fn export_procedures(
        &self,
        request: Request<v1::ExportProceduresRequest>,
    ) -> Reply<Self::ExportProceduresStream> {
        let view = if request.get_ref().events { view::procedure_with_events } else { view::procedure };
        self.stream(|services, sink| async move {
            let mut scan = services.leader.procedures().scan().await?;
            loop {
                let (mut procedures, mut bytes) = (Vec::new(), 0);
                while bytes < PAGE_BYTES
                    && let Some(info) = scan.next().await?
                {
                    let procedure = view(&info);
                    bytes += procedure.encoded_len();
                    procedures.push(procedure);
                }
                sink.send(v1::ExportProceduresResponse { procedures }).await?;
                if bytes < PAGE_BYTES {
                    return Ok(());
                }
            }
        })
        .await
    }

    async fn wait_procedure(&self, request: Request<v1::WaitProcedureRequest>) -> Reply<v1::WaitProcedureResponse> {
        let v1::WaitProcedureRequest { id, timeout } = request.into_inner();
        self.call(|services| async move {
            let procedure = Wait::within(timeout)?.on(services.leader.procedures(), id.parse()?).await?;
            Ok(v1::WaitProcedureResponse { procedure: Some(view::procedure(&procedure)) })
        })
        .await
    }

    async fn watch_procedures(
        &self,
        request: Request<v1::WatchProceduresRequest>,
    ) -> Reply<Self::WatchProceduresStream> {
        self.watch(|services, sink| async move {
            let mut watch = services.leader.procedures().watch(request.get_ref().after_cursor).await?;
            sink.send(v1::WatchProceduresResponse { procedure: None, cursor: watch.cursor() }).await?;
            loop {
                let update = watch.next().await?;
                let procedure = Some(view::procedure(&update.procedure));
                sink.send(v1::WatchProceduresResponse { procedure, cursor: update.cursor }).await?;
            }
        })
        .await
    }

    async fn cancel_procedure(&self, request: Request<ControlProcedureRequest>) -> Reply<v1::CancelProcedureResponse> {
        let request = signed(request.into_inner());
        self.call(|services| async move {
            let (procedures, id) = (services.leader.procedures(), request.id.parse()?);
            let outcome = match procedures.cancel(id, &signature(&request)).await? {
                Cancellation::WillUndo => CancelOutcome::WillUndo,
                Cancellation::StopsPartway => CancelOutcome::StopsPartway,
                _ => CancelOutcome::TooLate,
            };
            let procedure = Some(view::procedure(&*procedures.get(id).await?));
            Ok(v1::CancelProcedureResponse { outcome: outcome.into(), procedure })
        })
        .await
    }

    async fn pause_procedure(&self, request: Request<ControlProcedureRequest>) -> Reply<ControlProcedureResponse> {
        self.control(Control::Pause, request.into_inner()).await
    }

    async fn resume_procedure(&self, request: Request<ControlProcedureRequest>) -> Reply<ControlProcedureResponse> {
        self.control(Control::Resume, request.into_inner()).await
    }

    async fn retry_procedure(&self, request: Request<ControlProcedureRequest>) -> Reply<ControlProcedureResponse> {
        self.control(Control::Retry, request.into_inner()).await
    }

    async fn abandon_procedure(&self, request: Request<ControlProcedureRequest>) -> Reply<ControlProcedureResponse> {
        self.control(Control::Abandon, request.into_inner()).await
    }

    async fn list_locks(&self, _: Request<v1::ListLocksRequest>) -> Reply<Self::ListLocksStream> {
        self.stream(|services, sink| async move {
            let locks = services.leader.procedures().locks()?.into_iter().map(view::lock);
            sink.send_pages(locks, |locks| v1::ListLocksResponse { locks }).await
        })
        .await
    }

    async fn list_poisons(&self, _: Request<v1::ListPoisonsRequest>) -> Reply<Self::ListPoisonsStream> {
        self.stream(|services, sink| async move {
            let poisons = services.leader.procedures().poisons()?.into_iter().map(view::poison);
            sink.send_pages(poisons, |poisons| v1::ListPoisonsResponse { poisons }).await
        })
        .await
    }

    async fn clear_poison(&self, request: Request<v1::ClearPoisonRequest>) -> Reply<v1::SubmitResponse> {
        let v1::ClearPoisonRequest { key, force, options } = request.into_inner();
        self.submit(options, |leader, origin| async move { leader.clear_poison(&key, force, origin).await }).await
    }
}

enum Control {
    Pause,
    Resume,
    Retry,
    Abandon,
}

impl Api {
    async fn control(&self, control: Control, request: ControlProcedureRequest) -> Reply<ControlProcedureResponse> {
        let request = signed(request);
        self.call(|services| async move {
            let (procedures, id) = (services.leader.procedures(), request.id.parse()?);
            match control {
                Control::Pause => procedures.pause(id, &signature(&request)).await?,
                Control::Resume => procedures.resume(id, &signature(&request)).await?,
                Control::Retry => procedures.retry(id, &signature(&request)).await?,
                Control::Abandon => procedures.abandon(id, &request.requester, &request.reason).await?,
            }
            Ok(ControlProcedureResponse { procedure: Some(view::procedure(&*procedures.get(id).await?)) })
        })
        .await
    }
}

fn signed(request: ControlProcedureRequest) -> ControlProcedureRequest {
    ControlProcedureRequest { requester: who_asks(request.requester), ..request }
}

/// Who gave a command, and why if they said.
fn signature(ControlProcedureRequest { requester, reason, .. }: &ControlProcedureRequest) -> String {
    if reason.is_empty() { requester.clone() } else { format!("{requester} ({reason})").trim_start().to_owned() }
}

/// Has the filter find what happened to the table under its earlier names too.
pub(crate) fn include_former_names(filter: &mut Filter, table: &Table) {
    for (name, until_micros) in &table.former_names {
        let until = filter.former_subjects.entry(name.to_string()).or_default();
        *until = (until_micros / 1_000).unsigned_abs().max(*until);
    }
}

fn read_filter(leader: &Leader, request: v1::ListProceduresRequest) -> Result<Filter> {
    let v1::ListProceduresRequest { state, table, page_size, page_token } = request;
    let mut filter = Filter::default();
    filter.state = match v1::ProcedureState::try_from(state).map_err(|_| invalid(format!("{state} is not a state")))? {
        v1::ProcedureState::Unspecified => None,
        state => Some(state.name().parse()?),
    };
    if !table.is_empty() {
        let name = table.parse::<QualifiedName>().map_err(invalid)?;
        filter.subject = Some(name.to_string());
        leader.read(|catalog, _| catalog.table(&name).map(|table| include_former_names(&mut filter, table)))?;
    }
    if !page_token.is_empty() {
        filter.before = Some(page_token.parse().map_err(|_| invalid("page_token is not one that this call gave"))?);
    }
    filter.limit =
        1 + if page_size == 0 { DEFAULT_PAGE_PROCEDURES } else { MAX_PAGE_PROCEDURES.min(page_size as usize) };
    Ok(filter)
}
