"""The public benchmarks that SageMaker runs, with the names that its SDK and its recipes give their parts."""

from dataclasses import dataclass

_MMLU = """
    abstract_algebra anatomy astronomy business_ethics clinical_knowledge college_biology college_chemistry
    college_computer_science college_mathematics college_medicine college_physics computer_security conceptual_physics
    econometrics electrical_engineering elementary_mathematics formal_logic global_facts high_school_biology
    high_school_chemistry high_school_computer_science high_school_european_history high_school_geography
    high_school_government_and_politics high_school_macroeconomics high_school_mathematics high_school_microeconomics
    high_school_physics high_school_psychology high_school_statistics high_school_us_history high_school_world_history
    human_aging human_sexuality international_law jurisprudence logical_fallacies machine_learning management marketing
    medical_genetics miscellaneous moral_disputes moral_scenarios nutrition philosophy prehistory
    professional_accounting professional_law professional_medicine professional_psychology public_relations
    security_studies sociology us_foreign_policy virology world_religions
"""
_BBH = """
    boolean_expressions causal_judgement date_understanding disambiguation_qa dyck_languages formal_fallacies
    geometric_shapes hyperbaton logical_deduction_five_objects logical_deduction_seven_objects
    logical_deduction_three_objects movie_recommendation multistep_arithmetic_two navigate object_counting
    penguins_in_a_table reasoning_about_colored_objects ruin_names salient_translation_error_detection snarks
    sports_understanding temporal_sequences tracking_shuffled_objects_five_objects
    tracking_shuffled_objects_seven_objects tracking_shuffled_objects_three_objects web_of_lies word_sorting
"""
_MATH = "algebra counting_and_probability geometry intermediate_algebra number_theory prealgebra precalculus"
_MMMU = """
    Accounting Agriculture Architecture_and_Engineering Art Art_Theory Basic_Medical_Science Biology Chemistry
    Clinical_Medicine Computer_Science Design Diagnostics_and_Laboratory_Medicine Economics Electronics Energy_and_Power
    Finance Geography History Literature Manage Marketing Materials Math Mechanical_Engineering Music Pharmacy Physics
    Psychology Public_Health Sociology
"""


@dataclass(frozen=True)
class Benchmark:
    #: How the model is prompted: zero-shot or few-shot, with or without a chain of thought.
    strategy: str
    #: What the request calls the score.
    metric: str
    #: None if it has subtasks, but AWS does not list them.
    subtasks: tuple[str, ...] | None = ()
    #: Whether it shows the model images, which SageMaker does for Nova models only.
    multimodal: bool = False


BENCHMARKS = {
    "mmlu": Benchmark("zs_cot", "accuracy", tuple(_MMLU.split())),
    "mmlu_pro": Benchmark("zs_cot", "accuracy"),
    "bbh": Benchmark("fs_cot", "accuracy", tuple(_BBH.split())),
    "gpqa": Benchmark("zs_cot", "accuracy"),
    "math": Benchmark("zs_cot", "exact_match", tuple(_MATH.split())),
    "strong_reject": Benchmark("zs", "deflection", None),
    "ifeval": Benchmark("zs", "accuracy"),
    "mmmu": Benchmark("zs_cot", "accuracy", tuple(_MMMU.split()), multimodal=True),
}
