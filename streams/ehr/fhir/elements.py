"""The elements of FHIR R4 that are read, under FHIR's own names. The decoder skips all others."""

from msgspec import Raw, Struct, field

RESOURCE_TYPES = frozenset(
    """
    Account ActivityDefinition AdministrableProductDefinition AdverseEvent AllergyIntolerance Appointment
    AppointmentResponse AuditEvent Basic Binary BiologicallyDerivedProduct BodyStructure Bundle
    CapabilityStatement CarePlan CareTeam CatalogEntry ChargeItem ChargeItemDefinition Citation Claim
    ClaimResponse ClinicalImpression ClinicalUseDefinition CodeSystem Communication CommunicationRequest
    CompartmentDefinition Composition ConceptMap Condition Consent Contract Coverage
    CoverageEligibilityRequest CoverageEligibilityResponse DetectedIssue Device DeviceDefinition
    DeviceMetric DeviceRequest DeviceUseStatement DiagnosticReport DocumentManifest DocumentReference
    EffectEvidenceSynthesis Encounter Endpoint EnrollmentRequest EnrollmentResponse EpisodeOfCare
    EventDefinition Evidence EvidenceReport EvidenceVariable ExampleScenario ExplanationOfBenefit
    FamilyMemberHistory Flag Goal GraphDefinition Group GuidanceResponse HealthcareService ImagingStudy
    Immunization ImmunizationEvaluation ImmunizationRecommendation ImplementationGuide Ingredient
    InsurancePlan Invoice Library Linkage List Location ManufacturedItemDefinition Measure MeasureReport
    Media Medication MedicationAdministration MedicationDispense MedicationKnowledge MedicationRequest
    MedicationStatement MedicinalProduct MedicinalProductAuthorization MedicinalProductContraindication
    MedicinalProductDefinition MedicinalProductIndication MedicinalProductIngredient
    MedicinalProductInteraction MedicinalProductManufactured MedicinalProductPackaged
    MedicinalProductPharmaceutical MedicinalProductUndesirableEffect MessageDefinition MessageHeader
    MolecularSequence NamingSystem NutritionOrder NutritionProduct Observation ObservationDefinition
    OperationDefinition OperationOutcome Organization OrganizationAffiliation PackagedProductDefinition
    Parameters Patient PaymentNotice PaymentReconciliation Person PlanDefinition Practitioner
    PractitionerRole Procedure Provenance Questionnaire QuestionnaireResponse RegulatedAuthorization
    RelatedPerson RequestGroup ResearchDefinition ResearchElementDefinition ResearchStudy ResearchSubject
    RiskAssessment RiskEvidenceSynthesis Schedule SearchParameter ServiceRequest Slot Specimen
    SpecimenDefinition StructureDefinition StructureMap Subscription SubscriptionStatus SubscriptionTopic
    Substance SubstanceDefinition SubstanceNucleicAcid SubstancePolymer SubstanceProtein
    SubstanceReferenceInformation SubstanceSourceMaterial SubstanceSpecification SupplyDelivery
    SupplyRequest Task TerminologyCapabilities TestReport TestScript ValueSet VerificationResult
    VisionPrescription
    """.split()  # noqa: SIM905
)
"""Of R4 and R4B."""


class Element(Struct, gc=False, frozen=True):
    """The defaults are shared, so none can change."""


class Kind(Element, frozen=True):
    resourceType: str


class Named(Kind, frozen=True):
    id: str = ""


class Coding(Element, frozen=True):
    system: str = ""
    code: str = ""
    display: str = ""


class Concept(Element, frozen=True):
    coding: tuple[Coding, ...] = ()
    text: str = ""


class Quantity(Element, frozen=True):
    value: float | None = None
    comparator: str = ""
    code: str = ""
    unit: str = ""


class Identifier(Element, frozen=True):
    system: str = ""
    value: str = ""
    use: str = ""


class Reference(Element, frozen=True):
    reference: str = ""
    identifier: Identifier | None = None


class Period(Element, frozen=True):
    start: str = ""
    end: str = ""


class Meta(Element, frozen=True):
    lastUpdated: str = ""


class Resource(Element, frozen=True):
    id: str = ""
    meta: Meta = Meta()
    status: str = ""
    subject: Reference | None = None


class Coded(Resource, frozen=True):
    code: Concept = Concept()
    encounter: Reference | None = None


class Valued(Coded, frozen=True):
    """An Observation, or one of its components."""

    valueQuantity: Quantity | None = None
    valueCodeableConcept: Concept | None = None
    valueString: str | None = None
    valueInteger: int | None = None
    valueBoolean: bool | None = None


class Observation(Valued, frozen=True):
    resourceType: str = ""
    component: tuple[Valued, ...] = ()
    partOf: tuple[Reference, ...] = ()
    effectiveDateTime: str = ""
    effectiveInstant: str = ""
    effectivePeriod: Period | None = None
    issued: str = ""


class Condition(Coded, frozen=True):
    verificationStatus: Concept = Concept()
    recordedDate: str = ""


class ClassPeriod(Element, frozen=True):
    kind: Coding = field(default=Coding(), name="class")
    period: Period = Period()


class Encounter(Resource, frozen=True):
    identifier: tuple[Identifier, ...] = ()
    kind: Coding = field(default=Coding(), name="class")
    classHistory: tuple[ClassPeriod, ...] = ()
    period: Period = Period()


class PatientLink(Element, frozen=True):
    other: Reference | None = None
    type: str = ""


class Patient(Resource, frozen=True):
    identifier: tuple[Identifier, ...] = ()
    gender: str = ""
    birthDate: str = ""
    deceasedDateTime: str = ""
    link: tuple[PatientLink, ...] = ()


class Request(Element, frozen=True):
    method: str = ""
    url: str = ""


class Response(Element, frozen=True):
    lastModified: str = ""


class Entry(Element, frozen=True):
    fullUrl: str = ""
    resource: Raw = Raw()
    request: Request | None = None
    response: Response | None = None


class Link(Element, frozen=True):
    relation: str = ""
    url: str = ""


class Bundle(Kind, frozen=True):
    type: str = ""
    meta: Meta = Meta()
    link: tuple[Link, ...] = ()
    entry: tuple[Entry, ...] = ()

    @property
    def next(self) -> str | None:
        return next((each.url for each in self.link if each.relation == "next" and each.url), None)
