//! Reading the cross-reference map.

use creel_common::ids::RequestId;
use creel_common::problem::Problem;
use creel_common::wire::{Page, RequestStatus, RequestsQuery};
use creel_scheduler::{RequestKey, RequestView};

use super::access::AppReader;
use super::paging::Paging;
use super::{Service, present, store_failed};

impl Service {
    pub async fn requests(
        &self,
        AppReader { app, sees_specs }: AppReader,
        query: RequestsQuery,
    ) -> Result<Page<RequestStatus>, Problem> {
        let paging = Paging::<u32>::new(query.limit, query.after)?;
        let (first, wanted, waiting) = (RequestKey(paging.after), paging.wanted(), query.waiting);
        let live = self.ask(move |scheduler, now| {
            Some(scheduler.requests(app, first, waiting, now)?.take(wanted).collect())
        });
        let views: Vec<RequestView> = match live.await? {
            Some(views) => views,
            None if waiting == Some(true) => Vec::new(),
            None => {
                let first = first.max(self.stored_app(app).await?.record.first_request);
                self.store.settled_requests(app, first, wanted).await.map_err(store_failed)?
            }
        };
        let paging =
            paging.fitted_to(views.iter().map(|view| view.request.terms.launch.as_deref()));
        Ok(paging.page(views, |view| view.key.0 + 1, |view| present::request(view, sees_specs)))
    }

    pub async fn request(
        &self,
        AppReader { app, sees_specs }: AppReader,
        id: RequestId,
    ) -> Result<RequestStatus, Problem> {
        let sought = id.clone();
        let view =
            match self.ask(move |scheduler, now| scheduler.request(app, &sought, now)).await? {
                Some(view) => view,
                None => match self.store.request_key(app, &id).await.map_err(store_failed)? {
                    Some(key) => {
                        self.store.settled_requests(app, key, 1).await.map_err(store_failed)?.pop()
                    }
                    None => None,
                },
            };
        let view = view.ok_or_else(|| Problem::not_found(format_args!("request {id} in {app}")))?;
        Ok(present::request(view, sees_specs))
    }
}
